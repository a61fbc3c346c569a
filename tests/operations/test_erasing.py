import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
from django.db import connection, connections, transaction
from django.utils import timezone

from dirthara_messaging import operations, outbox
from dirthara_messaging.exceptions import InvalidOption
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.operations import batches, history
from dirthara_messaging.schema import Phase
from dirthara_messaging.store import Store
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.conflicts import rerun_on_conflict
from dirthara_messaging.store.due import Scope
from dirthara_messaging.store.settle import acknowledge, settle
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.compensation import compensated
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db
committed = pytest.mark.django_db(transaction=True)

PERSONAL = {
    "payload": '{"to":"ann@example.com"}',
    "headers": {"user": "ann"},
    "key": "ann",
    "replace_key": "ann",
    "correlation_id": "ann",
    "last_error": "No mailbox for ann",
}


def claim(limit, destination="remote"):
    return Claimer(Scope(destination), "tests", "worker", 300).claim(Store(connection), limit)


@pytest.mark.parametrize("trait", [{}, {"phase": Phase.HELD}, {"failed": True}, {"stale": True}])
def test_an_unfinished_row_is_discarded_and_recorded(trait):
    row, other = Row(**trait | PERSONAL), Row()

    assert operations.erase(rows.filter(pk=row.pk), by="bob") == 1

    (entry,) = history.read("default", 9)
    assert (entry.action, entry.actor, entry.rows) == ("erase", "bob", [(row.pk, row.message_id, row.name)])
    assert list(rows.all()) == [other]


@pytest.mark.parametrize(
    "trait", [{"delivered": True}, {"deduplicated": True}, {"deduplicated": True, "stale": True, "phase": Phase.READY}]
)
def test_a_row_that_stays_has_nothing_personal_and_nothing_to_do(trait):
    before = Row(**trait, **PERSONAL, tenant="acme", due_at=timezone.now() - timedelta(days=1))

    assert operations.erase(rows.all()) == 1

    row = rows.get()
    assert "ann" not in repr(list(rows.values_list()))
    assert (row.size, row.lane, row.in_order, row.lease_token, row.phase) == (0, None, False, None, Phase.DELIVERED)
    assert (row.message_id, row.tenant, row.delivered_at) == (before.message_id, "acme", before.delivered_at)
    # The retention counts from the delivery, or else from the erasing.
    assert row.due_at == (before.due_at if row.delivered_at else row.erased_at)
    assert (operations.replay(rows.all(), force=True), operations.erase(rows.all())) == (0, 0)


def test_contents_that_the_retention_took_do_not_count_as_erased():
    Row(delivered=True, deduplicated=True, payload="")
    assert (operations.erase(rows.all()), rows.get().erased_at) == (0, None)


def test_a_repeat_does_not_bring_an_erased_message_back():
    for _ in range(2):
        with transaction.atomic():
            outbox.publish(Job(1), dedup_key="welcome")
        erased = operations.erase(rows.all())

    drain_outbox()
    assert (erased, effects()) == (0, [])


@committed
@pytest.mark.parametrize("deduplicated", [False, True])
def test_the_next_row_of_the_key_goes_on(deduplicated):
    head, behind = Row(failed=True, key="k", deduplicated=deduplicated), Row(key="k")
    assert claim(9, "local") is None
    assert rows.get(pk=behind.pk).phase == Phase.HELD

    operations.erase(rows.filter(pk=head.pk))

    assert claim(9, "local").ids == [behind.pk]


@committed
def test_leased_rows_are_skipped_and_reported_until_they_are_settled(caplog):
    commit(map(Parcel, range(3)), key="k")
    store, taken = Store(connection), claim(2)
    with transaction.atomic():
        assert acknowledge(store, taken, taken.ids[:1])

    erased = operations.erase(rows.all())

    assert (erased, erased.skipped) == (1, taken.ids)
    assert "2 rows were in use" in caplog.text
    assert settle(store, taken, taken.ids, {}).delivered == 2
    erased = operations.erase(rows.all())
    assert (erased, erased.skipped) == (2, [])


@committed
def test_a_dispatcher_that_outlived_its_lease_cannot_undo_the_erasing():
    Row(destination="remote", deduplicated=True, **PERSONAL)
    taken = claim(1)
    rows.update(lease_until=timezone.now() - timedelta(hours=1))

    assert operations.erase(rows.all()) == 1

    before = rows.values().get()
    assert not acknowledge(Store(connection), taken, taken.ids[:1])
    assert settle(Store(connection), taken, taken.ids, {}).delivered == 0
    assert rows.values().get() == before


@committed
@pytest.mark.parametrize("keys", [0, 7])
def test_beside_claims_each_row_is_either_erased_or_claimed_whole(monkeypatch, keys):
    monkeypatch.setattr(batches, "BATCH_ROWS", 5)
    OutboxMessage.objects.bulk_create(
        Row.build(destination="remote", key=str(n % keys) if keys else None, deduplicated=n % 2) for n in range(120)
    )
    everything, start = set(rows.values_list("id", flat=True)), threading.Barrier(2)

    def dispatch():
        claimed, store = {}, Store(connection)
        start.wait(60)
        while taken := rerun_on_conflict(connection, lambda: claim(3), seconds=60):
            claimed |= {row_id: each.payload for row_id, each in zip(taken.ids, taken.envelopes, strict=True)}
            rerun_on_conflict(connection, partial(settle, store, taken, taken.ids, {}), seconds=60)
        connections.close_all()
        return claimed

    with ThreadPoolExecutor(1) as thread:
        claims = thread.submit(dispatch)
        start.wait(60)
        erased = operations.erase(rows.all())
        claimed = claims.result(120)

    recorded = {row.id for entry in history.read("default", 999) for row in entry.rows}
    assert set(claimed.values()) <= {b"{}"}
    assert len(recorded) == erased
    assert recorded == everything - set(erased.skipped)
    assert set(rows.filter(size__gt=0).values_list("id", flat=True)) == set(erased.skipped)
    assert set(rows.exclude(delivered_at=None).values_list("id", flat=True)) == set(claimed)


def test_on_failed_copies_go_with_their_original():
    original, copy = compensated({"delivered": True}, payload='"ann"')
    compensated()

    assert operations.erase(rows.filter(pk=original.pk)) == 2

    assert (rows.count(), rows.get(size=0)) == (3, copy)
    assert {row.id for row in history.read("default", 1)[0].rows} == {original.pk, copy.pk}


def test_an_original_stays_while_its_copy_runs_so_that_the_same_call_finds_both_again():
    original, copy = compensated({"processing": True})
    chosen = rows.filter(pk=original.pk)

    erased = operations.erase(chosen)
    assert (erased, erased.skipped) == (0, [original.pk, copy.pk])

    rows.update(lease_token=None, lease_until=None)
    assert (operations.erase(chosen), rows.count()) == (2, 0)


def test_contains_narrows_any_queryset():
    first, _, third = (Row(payload=f'"{text}"') for text in ("ann", "bob", "ann"))

    assert operations.erase(rows.order_by("id")[:2], contains="Ann") == 1

    assert (rows.filter(pk=first.pk).exists(), rows.count(), rows.latest("id")) == (False, 2, third)


@pytest.mark.parametrize(("contains", "complaint"), [("", "is empty"), (" ", "is empty"), (7, "takes text")])
def test_a_text_that_would_match_anything_is_refused(contains, complaint):
    Row()
    with pytest.raises(InvalidOption, match=complaint):
        operations.erase(rows.all(), contains=contains)
    with pytest.raises(InvalidOption, match=r"operations.erase\(\) takes a queryset"):
        operations.erase(rows.get())


@committed
def test_it_rolls_back_with_the_callers_transaction():
    Row(delivered=True), Row()
    with transaction.atomic():
        assert operations.erase(rows.all()) == 2
        transaction.set_rollback(True)
    assert (rows.filter(size__gt=0).count(), history.read("default", 9)) == (2, [])
