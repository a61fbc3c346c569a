"""Short chaos runs, on a private server of the suite's kind."""

import re
import subprocess
import sys

import pytest
from django.db import connection

from tests.support.processes import ROOT
from tests.support.servers import kind_of

pytestmark = [pytest.mark.slow, pytest.mark.service("private-db"), pytest.mark.django_db, pytest.mark.timeout(400)]


def run(*options):
    command = [sys.executable, "-m", "tests.chaos", kind_of(connection), *options]
    # In a session of its own: a process group that is orphaned while a member is paused gets SIGHUP.
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, start_new_session=True)
    print(result.stdout, result.stderr)
    figures = re.findall(r"^  (.+?) +([\d,]+)$", result.stdout, re.MULTILINE)
    return result.returncode, {name: int(figure.replace(",", "")) for name, figure in figures}


def test_nothing_is_lost_reordered_or_applied_twice():
    code, figures = run("--messages=6000", "--kills=12", "--pauses=6")

    assert code == 0
    assert figures["messages committed"] >= 6000
    assert figures["messages rolled back"] > 0
    assert figures["dispatchers killed"] == 12
    assert figures["repeats at remote receivers (allowed)"] > 0


@pytest.mark.parametrize(
    ("sabotage", "kills", "pauses", "violation"),
    [("fencing", 0, 14, "applied twice"), ("ordering", 2, 0, "reordered"), ("transaction", 14, 0, "applied twice")],
)
def test_the_checker_catches_a_dispatcher_without_its(sabotage, kills, pauses, violation):
    options = ["--messages=3000", f"--kills={kills}", f"--pauses={pauses}", f"--sabotage={sabotage}"]
    # Whether a fault does harm depends on timing, and on a loaded machine a whole run can get away with it.
    runs = (run(*options, f"--seed={seed}") for seed in (1, 2, 3))

    assert any(code == 1 and figures[violation] > 0 for code, figures in runs)
