from datetime import timedelta

import pytest
from django.utils import timezone

from dirthara_messaging import operations
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.operations import actions
from dirthara_messaging.schema import NO_RECEIVER, Phase
from dirthara_messaging.testing.factories import OutboxMessageFactory

pytestmark = pytest.mark.django_db


@pytest.fixture
def kinds():
    later = timezone.now() + timedelta(hours=1)
    traits = {
        "due": {},
        "scheduled": {"due_at": later},
        "held": {"phase": Phase.HELD},
        "processing": {"processing": True},
        "stale": {"stale": True},
        "failed": {"failed": True},
        "delivered": {"delivered": True},
        "unreceived": {"delivered": True, "destination": NO_RECEIVER},
    }
    for name, trait in traits.items():
        OutboxMessageFactory(name=name, **trait)


def table():
    return {row["name"]: row for row in OutboxMessage.objects.values()}


@pytest.mark.parametrize(
    ("action", "fits"),
    [
        ("retry", {"failed"}),
        ("send_now", {"scheduled"}),
        ("replay", {"delivered"}),
        ("recover", {"stale"}),
        ("discard", {"due", "scheduled", "held", "stale", "failed"}),
    ],
)
def test_an_action_changes_exactly_the_rows_that_its_dry_run_names(kinds, action, fits):
    act, before, foreseen, reported = getattr(operations, action), table(), [], []

    assert act(OutboxMessage.objects.all(), dry_run=True, on_batch=foreseen.extend) == len(fits)
    assert table() == before
    assert act(OutboxMessage.objects.all(), on_batch=reported.extend) == len(fits)

    after = table()
    assert {name for name in before if after.get(name) != before[name]} == fits
    assert {row.name for row in foreseen} == {row.name for row in reported} == fits
    assert all(after[name]["phase"] == Phase.READY and not after[name]["lease_token"] for name in fits & set(after))


@pytest.mark.parametrize("action", ["retry", "discard"])
@pytest.mark.parametrize(("limit", "count"), [(None, 14), (7, 7), (9, 9), (99, 14)])
def test_batches_are_bounded_and_of_one_destination(monkeypatch, action, limit, count):
    monkeypatch.setattr(actions, "BATCH_ROWS", 3)
    monkeypatch.setattr(actions, "PAGE_ROWS", 7)
    for number in range(14):
        OutboxMessageFactory(failed=True, destination="remote" if number % 2 else "local")
    batches = []

    assert getattr(operations, action)(OutboxMessage.objects.all(), on_batch=batches.append, limit=limit) == count

    assert OutboxMessage.objects.failed().count() == 14 - count
    assert all(len(batch) <= 3 and len({row.destination for row in batch}) == 1 for batch in batches)
