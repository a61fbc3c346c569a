"""What the operator's pages promise, against the code."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dirthara_messaging import prometheus
from dirthara_messaging.operations.readiness import CHECKS
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.docs.following import BLOCK
from tests.support.processes import ROOT, child_environment

pytestmark = pytest.mark.only_on("sqlite")

OPERATING, OBSERVABILITY = ((ROOT / "docs" / f"{name}.md").read_text() for name in ("operating", "observability"))


def test_the_table_of_checks_is_the_codes():
    assert re.findall(r"^\| `(\w+)` \| (process|backlog) \| `(\w+)`", OPERATING, re.MULTILINE) == list(CHECKS)


def test_the_metrics_and_alert_rules_name_what_is_exported():
    families = [*prometheus.BacklogCollector().describe(), *prometheus.TrafficCollector().describe()]

    named = {re.sub("_(total|bucket)$", "", name) for name in re.findall(r"dirthara_outbox_\w+", OBSERVABILITY)}

    assert named == {family.name for family in families}


def test_the_liveness_command_passes_for_a_fresh_file_only(tmp_path):
    heartbeat = tmp_path / "alive"
    command = re.search(r"\[sh, -c, '(.*)'\]", OPERATING)[1].replace("/tmp/outbox-alive", heartbeat.name)

    def passes():
        return subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True).returncode == 0

    assert not passes()
    heartbeat.touch()
    assert passes()
    os.utime(heartbeat, (0, heartbeat.stat().st_mtime - 180))
    assert not passes()


def test_the_code_runs_and_metrics_register_before_the_apps_are_ready():
    blocks = [text for language, text in BLOCK.findall(OBSERVABILITY + OPERATING) if language == "python"]
    # The last acts on rows, and has the test below.
    *early, urls, _ = blocks
    script = "\n".join([*early, "register_metrics()", "import django; django.setup()", urls])

    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)


@pytest.mark.django_db
def test_the_example_of_an_action_retries_its_rows():
    *_, example = (text for language, text in BLOCK.findall(OPERATING) if language == "python")
    OutboxMessageFactory(failed=True, destination="billing")
    names = {"request": SimpleNamespace(user="operator")}

    exec(example, names)

    assert names["count"] == 1
