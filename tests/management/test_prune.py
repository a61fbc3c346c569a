from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dirthara_messaging.models import IdempotencyRecord
from dirthara_messaging.schema import NO_RECEIVER
from dirthara_messaging.store import Store, prune
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.commands import manage
from tests.support.outbox import rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def aged(name, days, **fields):
    OutboxMessageFactory(name=name, due_at=timezone.now() - timedelta(days=days), **{"delivered": True} | fields)


def left():
    return {row.name for row in rows.all()}


def test_only_delivered_rows_past_their_own_retention_go(configure, broker):
    configure(DESTINATIONS={"remote": broker.destination(RETENTION_SECONDS=None)}, DEDUP_SECONDS=timedelta(days=30))
    aged("old", 8)
    aged("old event", 8, destination=NO_RECEIVER)
    aged("old memory", 31, deduplicated=True)
    aged("young", 6)
    aged("forever", 900, destination="remote")
    aged("memory", 8, deduplicated=True)
    aged("failed", 900, delivered=False, failed=True)
    aged("pending", 900, delivered=False)

    result = manage("outbox_prune")

    assert (result.code, result.out.splitlines()[0]) == (0, "Pruned 3 rows and 0 idempotency keys.")
    assert left() == {"young", "forever", "memory", "failed", "pending"}


def test_an_unknown_destination_is_pointed_out_and_pruned_only_by_name():
    aged("orphan", 8, destination="removed")

    result = manage("outbox_prune", "--json")
    assert (result.json["unknown_destinations"], left()) == (["removed"], {"orphan"})
    assert "--destination" in result.err

    aged("other", 8)
    assert manage("outbox_prune", "--destination", "removed").code == 0
    assert left() == {"other"}


def test_expired_idempotency_keys_go():
    for digest, days in (("expired", -1), ("live", 1)):
        IdempotencyRecord.objects.create(digest=digest, expires_at=timezone.now() + timedelta(days=days))

    assert manage("outbox_prune", "--dry-run", "--json").json["idempotency_keys"] == 1
    assert manage("outbox_prune", "--json").json["idempotency_keys"] == 1
    assert [record.digest for record in IdempotencyRecord.objects.all()] == ["live"]


def test_keys_are_counted_in_bounded_steps(monkeypatch):
    monkeypatch.setattr(prune, "COUNT_STEP", 3)
    now = timezone.now()
    IdempotencyRecord.objects.bulk_create(
        IdempotencyRecord(digest=number, expires_at=now - timedelta(hours=number // 2 + 1)) for number in range(11)
    )

    with CaptureQueriesContext(connection) as queries:
        assert manage("outbox_prune", "--dry-run", "--json").json["idempotency_keys"] == 11

    assert sum(f"COUNT(*) FROM {prune.EXPIRED_KEYS.table}" in query["sql"] for query in queries) == 3


def test_what_expires_while_the_question_is_open_stays(monkeypatch):
    aged("counted", 1)

    def deliver_and_agree():
        # Later than the question, and past by the time of the answer.
        later = prune.clock(Store(connection)) + timedelta(milliseconds=5)
        OutboxMessageFactory(name="late", delivered=True, due_at=later)
        wait_until(lambda: prune.clock(Store(connection)) > later)
        return "yes"

    monkeypatch.setattr("builtins.input", deliver_and_agree)

    assert "This deletes 1 row" in manage("outbox_prune", "--older-than", "0s").err
    assert left() == {"late"}


def test_older_than_asks_first_and_keeps_the_memory_of_duplicates():
    aged("old", 3), aged("young", 1), aged("memory", 3, deduplicated=True)

    assert manage("outbox_prune", "--older-than", "2d").code == 1
    assert manage("outbox_prune", "--older-than", "2999-01-01", "--noinput").code == 1
    assert rows.count() == 3
    assert manage("outbox_prune", "--older-than", "2d", typed="yes\n").code == 0
    assert left() == {"young", "memory"}


def test_a_person_at_a_terminal_is_asked():
    aged("old", 8)

    assert (manage("outbox_prune", terminal=True, typed="n\n").code, left()) == (1, {"old"})
    assert (manage("outbox_prune", terminal=True, typed="y\n").code, left()) == (0, set())
