from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

from dirthara_messaging import message_handler
from dirthara_messaging.exceptions import DuplicateHandler, InvalidHandler
from dirthara_messaging.registry import Handler, discover, get_catalog
from dirthara_messaging.transports import Envelope
from tests.testapp.messages import Job, Parcel

if TYPE_CHECKING:
    from decimal import Decimal


@dataclass
class Refund:
    number: int


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def plain(message: Refund) -> Decimal:
    return message.number


@passing_through
async def wrapped_async(message: Refund):
    return message.number


class Callable:
    def __call__(self, message: Refund):
        return message.number


@pytest.mark.parametrize("target", [plain, wrapped_async, Callable, Callable()])
def test_functions_coroutines_and_classes_are_handlers(target):
    assert message_handler(target) is target
    (handler,) = get_catalog().handlers["local"][Refund]
    assert handler.call(Refund(7)) == 7


def test_a_union_handles_each_of_its_classes():
    def either(message: Refund | Parcel, envelope: Envelope): ...

    handler = Handler(either, may_take_envelope=True)
    assert (handler.classes, handler.takes_envelope) == ((Refund, Parcel), True)


def unannotated(message): ...
def takes_nothing(): ...
def takes_three(message: Refund, envelope, more): ...
def unresolvable(message: Decimal): ...
def of_a_set(message: set[Refund]): ...


def generator(message: Refund):
    yield


class NeedsArguments(Callable):
    def __init__(self, mailer): ...


class NotCallable:
    pass


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (unannotated, "must annotate its parameter 'message'"),
        (takes_nothing, "must take the message"),
        (takes_three, "must take the message"),
        (unresolvable, "outside TYPE_CHECKING"),
        (of_a_set, "cannot handle"),
        (generator, "is a generator"),
        (NeedsArguments, "without arguments"),
        (NotCallable, "__call__"),
    ],
)
def test_an_unusable_handler_is_refused_by_name(target, reason):
    with pytest.raises(InvalidHandler, match=f"{target.__name__} .*{reason}"):
        message_handler(target) and get_catalog()


def test_two_handlers_for_one_message_are_both_named():
    @message_handler
    def second(job: Job): ...

    with pytest.raises(DuplicateHandler, match=r"do_job and .*second"):
        get_catalog()


@pytest.fixture
def install_app(tmp_path, monkeypatch, settings):
    def install(files):
        for name, text in {"__init__.py": "", **files}.items():
            path = tmp_path / "found_app" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "found_app"]
        discover()

    yield install
    for name in [name for name in sys.modules if name.startswith("found_app")]:
        del sys.modules[name]


def test_a_messaging_package_is_imported_with_its_submodules_but_not_its_tests(install_app):
    handler = (
        "from dirthara_messaging import message_handler\nclass Found: pass\n"
        "@message_handler\ndef handle(message: Found): ..."
    )
    install_app(
        {
            "messaging/__init__.py": "",
            "messaging/deep/__init__.py": "",
            "messaging/deep/handlers.py": handler,
            "messaging/tests.py": "raise RuntimeError",
        }
    )
    assert "found_app.Found" in get_catalog().by_name


ALIASED_HANDLER = "from tests.registry.test_handlers import Refund, message_handler as on\n@on\ndef f(it: Refund): ..."


@pytest.mark.parametrize(
    "files",
    [
        {"messaging/orders.py": "import no_such_library\nfrom dirthara_messaging import message_handler"},
        {"messaging/orders.py": "import no_such_library", "bus.py": "from dirthara_messaging import *"},
        {"messaging/orders.py": "import no_such_library\nimport bus\n@bus.query_handler\ndef f(it: int): ..."},
        {"messaging/orders.py": "import no_such_library\n@projection_handler('totals')\ndef f(it: int): ..."},
        {"messaging/orders.py": f"{ALIASED_HANDLER}\nimport no_such_library"},
    ],
    ids=["there", "elsewhere in the app", "through another module", "a projection", "under another name"],
)
def test_an_import_error_in_an_app_that_uses_the_package_stops_start_up_and_names_the_module(install_app, files):
    with pytest.raises(ImportError, match="no_such_library") as failure:
        install_app({"messaging/__init__.py": "", **files})
    assert "found_app.messaging.orders" in failure.value.__notes__[0]


@pytest.mark.parametrize("module", ["messaging.py", "messaging/__init__.py", "messaging/sms.py"])
@pytest.mark.parametrize(
    "source",
    [
        "import no_such_library\n@bot.message_handler(commands=['start'])\ndef start(message): ...",
        "from django.conf import settings\nsettings.SMS_ACCOUNT",
        "raise SystemExit('Set SMS_ACCOUNT')",
        "print 'Python 2'",
    ],
    ids=["absent library", "absent setting", "exit", "syntax"],
)
def test_an_app_that_does_not_use_the_package_cannot_stop_start_up(install_app, caplog, module, source):
    install_app(({"messaging/__init__.py": ""} if "/" in module else {}) | {module: source})
    name = module.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    assert {(record.levelname, record.args[0]) for record in caplog.records} == {("WARNING", f"found_app.{name}")}


def test_handlers_are_found_in_an_app_that_never_names_the_package(install_app):
    install_app({"messaging.py": ALIASED_HANDLER})
    assert Refund in get_catalog().handlers["local"]
