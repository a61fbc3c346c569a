"""The manual's code and the example shop, under strict mypy with django-stubs, and under pyright."""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.processes import ROOT

from .following import BLOCK, Reader, append, file_of

pytestmark = [pytest.mark.only_on("sqlite"), pytest.mark.service("lint"), pytest.mark.timeout(900)]

# Each becomes an app, in place of the `shop` that its pages speak of.
WHOLE_PROGRAMS = {
    "tutorial": ["tutorial"],
    "sagas": ["sagas"],
    "write_path": ["events-and-projections", "commands-and-queries", "idempotency"],
}
# These show parts of a program, so they may use names and modules that they leave to the reader.
EXCERPTS = ["handlers", "publishing", "testing", "context", "tenants"]
USUAL_IMPORTS = """
from asgiref.sync import sync_to_async
from django.db import migrations, models
from django.dispatch import receiver
"""

MYPY_INI = f"""
[mypy]
strict = True
mypy_path = {ROOT}
plugins = mypy_django_plugin.main
[mypy-dirthara_messaging.*]
ignore_errors = True
[mypy-environ.*]
ignore_missing_imports = True
[mypy-excerpts.*]
disable_error_code = name-defined, import-not-found, import-untyped
[mypy.plugins.django-stubs]
django_settings_module = site_settings
"""
PYRIGHT_CONFIG = {
    "extraPaths": [str(ROOT)],
    # So that a line in expectations.py fails if the error that it expects is not found.
    "enableTypeIgnoreComments": True,
    "reportUnnecessaryTypeIgnoreComment": "error",
    "executionEnvironments": [
        {"root": "excerpts", "reportUndefinedVariable": "none", "reportMissingImports": "none"},
        {"root": "."},
    ],
}
EXPECTATIONS = """
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, assert_type

import attrs
import msgspec
import pydantic

from dirthara_messaging.cqrs import Command, Query, command_bus, query_bus
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.transports import Envelope
from sagas.messages import Ship
from sagas.messaging import ship
from tutorial.messages import OrderPlaced, PlaceOrder, SendReceipt
from tutorial.messaging import count_order, place_order, send_receipt
from tutorial.models import Order

@dataclass
class Numbers(Query[list[int]]): ...
@attrs.frozen
class WithAttrs(Command[str]): ...
class WithMsgspec(msgspec.Struct, Command[int]): ...
class WithPydantic(pydantic.BaseModel, Command["Order | None"]): ...
class Plain: ...

async def results() -> None:
    assert_type(command_bus.dispatch(PlaceOrder("id", "tea")), Order)
    assert_type(await command_bus.adispatch(PlaceOrder("id", "tea")), Order)
    assert_type(command_bus.dispatch(WithAttrs()), str)
    assert_type(command_bus.dispatch(WithMsgspec()), int)
    assert_type(command_bus.dispatch(WithPydantic()), Order | None)
    assert_type(query_bus.ask(Numbers()), list[int])
    assert_type(await query_bus.aask(Numbers()), list[int])
    assert_type(command_bus.dispatch(Plain()), Any)
    assert_type(await query_bus.aask(Plain()), Any)
    wider: Sequence[float] = query_bus.ask(Numbers())
    wrong: list[str] = query_bus.ask(Numbers())  # type: ignore
    wrong_too: int = await command_bus.adispatch(WithAttrs())  # type: ignore

def states() -> None:
    assert_type(OutboxMessage.objects.failed().filter(name="a").get(), OutboxMessage)
    assert_type(OutboxMessage.objects.filter(name="a").pending().get(), OutboxMessage)

def handlers_keep_their_signatures(envelope: Envelope) -> None:
    assert_type(place_order(PlaceOrder("id", "tea")), Order)
    send_receipt(SendReceipt(1), envelope)
    send_receipt(Ship(1), envelope)  # type: ignore
    count_order(OrderPlaced("tea"))
    count_order(Ship(1))  # type: ignore
    ship(Ship(1))
    ship(SendReceipt(1))  # type: ignore
"""


def write_page(page, package):
    """A block goes to the file that it names, or else to one of its own, after the imports of the blocks before it."""
    imports = [USUAL_IMPORTS] if package.name == "excerpts" else []
    blocks = [
        text for language, text in BLOCK.findall((ROOT / "docs" / f"{page}.md").read_text()) if language == "python"
    ]
    for number, text in enumerate(blocks, start=1):
        name = file_of(text) or ""
        if name.endswith("settings.py"):
            continue
        if package.name != "excerpts":
            text = re.sub(r"^from shop\b", f"from {package.name}", text, flags=re.MULTILINE)
        if package.name != "excerpts" and name:
            append(package / name.removeprefix("shop/"), text)
        else:
            append(package / f"{page.replace('-', '_')}_block_{number}.py", "".join(imports) + text)
        imports += re.findall(r"^(?:from \S+ )?import [^(\n]+\n", text, flags=re.MULTILINE)
    append(package / "__init__.py", "")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    for package, pages in (WHOLE_PROGRAMS | {"excerpts": EXCERPTS}).items():
        for page in pages:
            write_page(page, folder / package)
    # The shop's own tests have no annotations.
    shutil.copytree(ROOT / "example_project", folder / "example_project", ignore=shutil.ignore_patterns("tests"))
    (folder / "site_settings.py").write_text(
        f"from example_project.settings import *\nINSTALLED_APPS += {[*WHOLE_PROGRAMS]}\n"
    )
    (folder / "expectations.py").write_text(EXPECTATIONS)
    (folder / "mypy.ini").write_text(MYPY_INI)
    (folder / "pyrightconfig.json").write_text(json.dumps(PYRIGHT_CONFIG))
    return folder


def test_strict_mypy_passes(project):
    assert "Success" in Reader(project, sys.executable, PYTHONPATH=f"{project}:{ROOT}").run("python -m mypy .")


def test_pyright_passes(project):
    """With Playwright's Node. pyright's own launcher would download one, and look for a newer version of itself."""
    node, pyright = (Path(find_spec(name).origin).parent for name in ("playwright", "pyright"))
    command = [node / "driver" / "node", pyright / "dist" / "index.js", "--pythonpath", sys.executable]

    result = subprocess.run(command, cwd=project, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
