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
def of_a_list(message: list[Refund]): ...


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
        (of_a_list, "cannot handle"),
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


def test_an_import_error_in_a_messaging_module_stops_start_up_and_names_it(install_app):
    with pytest.raises(ImportError, match="no_such_library") as failure:
        install_app({"messaging/__init__.py": "", "messaging/orders.py": "import no_such_library"})
    assert "found_app.messaging.orders" in failure.value.__notes__[0]
