"""Erasing by text reports the stored results that have it, and erases them when asked."""

from dataclasses import dataclass
from typing import Annotated

import pytest

from dirthara_messaging import operations
from dirthara_messaging.cqrs import IdempotencyKey, command_bus, command_handler
from dirthara_messaging.exceptions import InvalidOption, ResultUnavailable
from dirthara_messaging.models import IdempotencyRecord
from dirthara_messaging.operations import stored_results
from tests.support.commands import manage
from tests.support.outbox import rows

pytestmark = pytest.mark.django_db

NAMES = ["José A", "Bob", "José B", "Cy", "José C"]


@dataclass(frozen=True)
class Greet:
    name: Annotated[str, IdempotencyKey]


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    monkeypatch.setattr(stored_results, "_READ_AT_A_TIME", 2)
    seen = []

    @command_handler
    def greet(command: Greet) -> str:
        seen.append(command.name)
        return f"Hello {command.name}"

    for name in NAMES:
        command_bus.dispatch(Greet(name))
    return seen


def kept():
    return IdempotencyRecord.objects.exclude(result=None).count()


def test_the_command_erases_them_only_when_asked_and_no_key_runs_again(runs):
    command = ["outbox_erase", "--contains", "JOSÉ"]

    told = manage(*command, "--noinput", "--json")
    assert (told.json["stored_results_left"], "add --stored-results" in told.err) == (3, True)
    assert "Would erase 3 stored results." in manage(*command, "--stored-results", "--dry-run").out
    assert "0 rows and 3 stored results" in manage(*command, "--stored-results", typed="no\n").err
    assert kept() == 5

    assert "Erased 3 stored results." in manage(*command, "--stored-results", typed="yes\n").out

    with pytest.raises(ResultUnavailable, match="erased"):
        command_bus.dispatch(Greet("José A"))
    assert (command_bus.dispatch(Greet("Bob")), kept(), runs) == ("Hello Bob", 2, NAMES)


def test_python_does_the_same(caplog):
    assert (operations.erase(rows.all(), contains="josé").stored_results, kept()) == (3, 5)
    assert "stored_results=True" in caplog.text
    with pytest.raises(InvalidOption, match="Pass contains"):
        operations.erase(rows.all(), stored_results=True)
    assert (operations.erase(rows.all(), contains="josé", stored_results=True).stored_results, kept()) == (3, 2)
