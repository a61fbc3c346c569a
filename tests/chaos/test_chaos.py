"""Short chaos runs, on a private server of the suite's kind."""

import re
import subprocess
import sys

import pytest
from django.db import connection

from tests.support.processes import ROOT
from tests.support.servers import kind_of

pytestmark = [pytest.mark.slow, pytest.mark.service("private-db"), pytest.mark.django_db, pytest.mark.timeout(400)]

MISCHIEF = [
    "handlers that caught an error, with a savepoint",
    "handlers that caught an error, without a savepoint",
    "handlers that rolled their transaction back",
    "handlers that closed connections",
    "handlers that lost their connection",
    "handlers that forked with multiprocessing",
    "handlers that forked with os.fork",
    "handlers that hung until their dispatcher exited",
    "handlers that raised in an on_commit hook",
    "deletions with the ORM",
    "deletions with SQL",
    "deletions of a key's failed first row",
    "discards",
    "replays of some rows",
    "replays of a whole key",
    "handlers that snoozed",
    "lists with a poison message among others",
    "attempts spent by poison messages",
    "retries of compensated rows",
    "replacements published",
    "cancels by id that were in time",
    "cancels by replace_key that were in time",
    "cancels that were too late",
]
DEADLOCKS = [
    "handlers that caught a deadlock, with a savepoint",
    "handlers that caught a deadlock, without a savepoint",
]


def run(*options):
    command = [sys.executable, "-m", "tests.chaos", kind_of(connection), *options]
    # In a session of its own: a process group that is orphaned while a member is paused gets SIGHUP.
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, start_new_session=True)
    print(result.stdout, result.stderr)
    figures = re.findall(r"^  (.+?) +([\d,]+)$", result.stdout, re.MULTILINE)
    return result.returncode, {name: int(figure.replace(",", "")) for name, figure in figures}


def test_nothing_is_lost_half_applied_applied_twice_reordered_or_stuck():
    code, figures = run("--messages=6000", "--kills=12", "--pauses=6", "--hangs=1")

    assert code == 0
    assert figures["messages committed"] >= 6000
    assert figures["messages rolled back"] > 0
    assert figures["dispatchers killed"] == 12
    assert figures["repeats at remote receivers (allowed)"] > 0
    kinds = MISCHIEF if connection.vendor == "sqlite" else MISCHIEF + DEADLOCKS
    assert [kind for kind in kinds if not figures.get(kind)] == []


@pytest.mark.parametrize(
    ("sabotage", "kills", "pauses", "violation"),
    [
        ("fencing", 0, 14, "applied twice"),
        ("ordering", 2, 0, "reordered"),
        ("transaction", 14, 0, "applied twice"),
        ("guard", 0, 0, "half-applied"),
    ],
)
def test_the_checker_catches_a_dispatcher_without_its(sabotage, kills, pauses, violation):
    options = ["--messages=3000", f"--kills={kills}", f"--pauses={pauses}", f"--sabotage={sabotage}"]
    # Whether a fault does harm depends on timing, and on a loaded machine a whole run can get away with it.
    runs = (run(*options, f"--seed={seed}") for seed in (1, 2, 3))

    assert any(code == 1 and figures[violation] > 0 for code, figures in runs)
