from datetime import datetime, timedelta

import pytest
from django.db import transaction
from django.utils import timezone

from dirthara_messaging import outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.commands import manage
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job, Parcel


def test_an_empty_outbox_is_ready(db):
    result = manage("outbox_ready")

    assert (result.code, result.out.splitlines()[-1]) == (0, "Ready.")
    assert ["remote", "0", "0", "0", "0", "0", "-"] in map(str.split, result.out.splitlines())


@pytest.mark.parametrize(("keys", "code"), [({"ENABLED": False}, "outbox_disabled"), ({"X": 1}, "settings_invalid")])
def test_a_process_that_cannot_work_exits_with_1(db, configure, keys, code):
    configure(**keys)

    text, document = manage("outbox_ready"), manage("outbox_ready", "--json")

    assert (text.code, document.code, document.json["status"]) == (1, 1, "unavailable")
    assert [finding["code"] for finding in document.json["findings"]] == [code]
    assert f"{code}: " in text.out


def test_a_missing_table_is_named_with_its_remedy(without_tables):
    result = manage("outbox_ready")

    assert result.code == 1
    assert "Run: manage.py migrate" in result.out


def test_it_shows_which_keys_are_blocked_and_why_until_one_retry_mends_them(transactional_db, configure, tmp_path):
    configure(RETRY_SCHEDULE=[])
    (broken := tmp_path / "broken").touch()
    with transaction.atomic():
        for number in range(30):
            outbox.publish(Job(number, f"fail-while {broken}"), key=min(number, 14))
    manage("outbox_dispatch", "--once")

    text, document = manage("outbox_ready"), manage("outbox_ready", "--json").json

    head = str(rows.failed().get(key="14").message_id)
    (database,) = document["databases"]
    local, shared = database["destinations"][0], {"state": "failed", "destination": "local", "capped": []}
    assert (text.code, document["status"]) == (3, "attention")
    assert (local["failed"], local["held"], database["blocked_keys"]) == (15, 15, 15)
    assert database["errors"] == [{"error": "RuntimeError: scripted failure", "rows": 15} | shared]
    assert database["blocked"][0] == {"key": "14", "message_id": head, "behind": 15} | shared
    assert all(part in text.out for part in (head, "RuntimeError: scripted failure", "failed_rows (default, local)"))

    broken.unlink()
    manage("outbox_retry", "--all"), manage("outbox_dispatch", "--once")

    assert sorted(effects()) == list(range(30))
    assert [number for number in effects() if number >= 14] == list(range(14, 30))
    assert manage("outbox_ready").code == 0


def test_rows_that_are_being_retried_are_shown_and_fail_nothing(db):
    later = timezone.now() + timedelta(hours=1)
    Row(message=Job(1), key="k", attempts=2, due_at=later, last_error="TimeoutError: slow")
    Row(message=Job(2), due_at=later)

    result = manage("outbox_ready", "--json")

    (database,) = result.json["databases"]
    assert (result.code, database["destinations"][0]["scheduled"], database["blocked_keys"]) == (0, 2, 1)
    assert [(each["state"], each["error"]) for each in database["errors"]] == [("retrying", "TimeoutError: slow")]


def test_an_outage_is_shown_while_rows_wait_and_fails_once_they_are_overdue(transactional_db, broker, configure):
    broker.go_down()
    commit([Parcel(1)])
    manage("outbox_dispatch", "--once")

    result = manage("outbox_ready")
    assert (result.code, "the test broker is down" in result.out) == (0, True)

    configure(READINESS={"MAX_DUE_SECONDS": 0})
    result = manage("outbox_ready")
    assert (result.code, "The destination is down." in result.out) == (3, True)

    manage("outbox_discard", "--state", "pending", "--noinput")
    out = manage("outbox_ready").out
    assert "has not been tried since" in out
    assert out.endswith("Ready.\n")


def test_times_are_right_in_a_project_without_time_zone_support(db, settings):
    settings.USE_TZ = False
    Row(message=Job(1), key="k", failed=True, created_at=datetime(2026, 3, 1, 12))
    Row(message=Job(2), due_at=timezone.now() - timedelta(seconds=100))

    local = manage("outbox_ready", "--json").json["databases"][0]["destinations"][0]
    minute = ["--published-since", "2026-03-01 12:00", "--published-until", "2026-03-01 12:01"]
    (row,) = manage("outbox_inspect", *minute, "--json").json

    assert local["oldest_due_seconds"] == pytest.approx(100, abs=30)
    assert row["created_at"] == "2026-03-01T11:00:00+00:00"
