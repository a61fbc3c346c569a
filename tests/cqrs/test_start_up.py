import os
from textwrap import dedent

import pytest

from tests.support.processes import Process

PRELUDE = """\
from __future__ import annotations
from dirthara_messaging.cqrs import command_handler, query_handler
"""
TWICE = "@{0}_handler\ndef one(x: Do): ...\n@{0}_handler\ndef two(x: Do): ...\nclass Do: ..."


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Run a command in a project whose one app has this module in its package `messaging`."""

    def start(source, *arguments):
        (tmp_path / "till" / "messaging").mkdir(parents=True)
        (tmp_path / "till" / "messaging" / "__init__.py").touch()
        (tmp_path / "till" / "messaging" / "sales.py").write_text(PRELUDE + dedent(source))
        monkeypatch.chdir(tmp_path)
        apps = ["dirthara_messaging", "till"]
        process = Process(arguments, tmp_path / "log", INSTALLED_APPS=apps, DIRTHARA_MESSAGING={}, ROOT_URLCONF=None)
        return process.wait(90), process.output

    return start


def test_handlers_are_found_with_no_settings(start):
    code, output = start("@command_handler\ndef sell(command: Sell) -> None: ...\nclass Sell: ...", "messaging_routes")

    assert code == os.EX_OK, output
    assert "till.messaging.sales.Sell\n    -> till.messaging.sales.sell" in output


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (TWICE.format("command"), "two handlers, till.messaging.sales.one and till.messaging.sales.two"),
        (TWICE.format("query"), "The query till.messaging.sales.Do has two handlers"),
        ("@command_handler\ndef sell(command): ...", "till.messaging.sales.sell must annotate"),
        ("@query_handler\ndef ask(query: Gone): ...", "till.messaging.sales.ask has an annotation"),
        ("@command_handler(using='othr')\ndef sell(command: int): ...", 'Did you mean "other"?'),
        ("import till.nowhere", "looked for handlers in till.messaging.sales"),
    ],
)
def test_a_mistake_stops_start_up_and_names_its_place(start, source, text):
    code, output = start(source, "shell", "-c", "pass")

    assert code != 0
    assert text in output
