from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import OperationalError, connection, transaction
from django.db.models import Count, F, Window
from django.db.models.functions import Length, RowNumber
from django.utils import timezone

from dirthara_messaging import operations
from dirthara_messaging.exceptions import InvalidOption, OutboxNotMigrated
from dirthara_messaging.models import ActionRecord, OutboxMessage
from dirthara_messaging.operations import batches, history
from dirthara_messaging.schema import NO_RECEIVER, Phase
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.commands import manage
from tests.support.outbox import rows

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
        "removed": {"delivered": True, "destination": "removed"},
        "emptied": {"delivered": True, "size": 0},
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
def test_an_action_changes_and_records_exactly_the_rows_that_fit(kinds, action, fits):
    act, before = getattr(operations, action), table()

    assert {row.name for row in act.fitting(rows.all())} == fits
    assert act(rows.all(), by="ann") == len(fits)

    after, (entry,) = table(), history.read("default", 9)
    assert {name for name in before if after.get(name) != before[name]} == fits
    assert all(after[name]["phase"] == Phase.READY and not after[name]["lease_token"] for name in fits & set(after))
    assert (entry.actor, entry.via, entry.action, entry.destination) == ("ann", "python", action, "local")
    assert set(entry.rows) == {(before[name]["id"], before[name]["message_id"], name) for name in fits}
    assert abs(timezone.now() - entry.at) < timedelta(minutes=1)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 3)
    monkeypatch.setattr(batches, "PAGE_ROWS", 7)


@pytest.mark.parametrize("action", ["retry", "discard"])
def test_batches_are_bounded_and_of_one_destination(small_batches, action):
    for number in range(14):
        OutboxMessageFactory(failed=True, destination="remote" if number % 2 else "local")
    seen = []

    assert getattr(operations, action).run(rows.all(), history.Actor("ann", "python"), on_batch=seen.append) == 14

    assert not rows.failed()
    assert all(len(batch) <= 3 and len({row.destination for row in batch}) == 1 for batch in seen)


QUERYSETS = {
    "slice": lambda: rows.order_by("-id")[2:12],
    "annotation": lambda: rows.annotate(length=Length("name")).filter(length=2).order_by("length"),
    "aggregate": lambda: rows.annotate(n=Count("id")).filter(n=1),
    "window": lambda: rows.annotate(n=Window(RowNumber(), partition_by=F("key"), order_by="id")).filter(n__lte=2),
    "union": lambda: rows.filter(key="0").union(rows.filter(name="1"), all=True),
    "subquery": lambda: rows.filter(key__in=rows.filter(name="1").values("key")),
    "deferred": lambda: rows.only("name").distinct().reverse(),
    "none": rows.none,
}
if connection.features.can_distinct_on_fields:
    QUERYSETS["distinct on"] = lambda: rows.order_by("key", "id").distinct("key")


@pytest.mark.parametrize("kind", QUERYSETS)
@pytest.mark.parametrize(("action", "trait"), [("retry", "failed"), ("discard", "failed"), ("replay", "delivered")])
def test_any_queryset_of_rows_is_taken_as_it_reads(small_batches, action, trait, kind):
    for number in range(18):
        OutboxMessageFactory(name=str(number), key=str(number % 4), **{trait if number % 5 else "processing": True})
    wanted, before = {row.name for row in QUERYSETS[kind]() if row.state == trait}, table()

    assert getattr(operations, action)(QUERYSETS[kind]()) == len(wanted)

    after = table()
    assert {name for name in before if int(name) % 5 and after.get(name) != before[name]} == wanted


def test_anything_else_is_refused_by_name():
    row = OutboxMessageFactory(failed=True)
    for given, named in [
        (row, "got OutboxMessage"),
        ([row], "got list"),
        (None, "got NoneType"),
        (OutboxMessage.objects, "got Manager"),
        (rows.values("name").annotate(Count("id")), "a queryset of values"),
        (ActionRecord.objects.all(), "a queryset of ActionRecord"),
        (rows.using("other"), "has no outbox"),
    ]:
        with pytest.raises(InvalidOption, match=named):
            operations.discard(given)
    assert rows.count() == 1


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("action", "trait"), [("retry", "failed"), ("discard", "failed"), ("replay", "delivered")])
def test_inside_atomic_the_change_and_its_record_belong_to_the_caller(small_batches, action, trait):
    for number in range(4):
        OutboxMessageFactory(name=str(number), key="k", **{trait: True})
    before = table()

    for rolls_back in (True, False):
        with transaction.atomic():
            assert getattr(operations, action)(rows.all()) == 4
            transaction.set_rollback(rolls_back)
        assert (table() == before, ActionRecord.objects.count()) == (rolls_back, 0 if rolls_back else 2)


@pytest.mark.django_db(transaction=True)
def test_with_autocommit_off_the_callers_transaction_stays_open():
    transaction.set_autocommit(False)
    try:
        OutboxMessageFactory(failed=True)
        assert operations.retry(rows.all()) == 1
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)
    assert (rows.count(), ActionRecord.objects.count()) == (0, 0)


@pytest.mark.django_db(transaction=True)
def test_no_batch_commits_without_its_record(small_batches):
    OutboxMessageFactory.create_batch(5, failed=True)
    inserts = []

    def fail_second_insert(execute, sql, *arguments):
        if sql.startswith("INSERT") and ActionRecord._meta.db_table in sql:
            inserts.append(sql)
            if len(inserts) == 2:
                raise OperationalError("the disk is full")
        return execute(sql, *arguments)

    with connection.execute_wrapper(fail_second_insert), pytest.raises(OperationalError):
        operations.discard(rows.all())

    assert (rows.count(), [len(entry.rows) for entry in history.read("default", 9)]) == (2, [3])


@pytest.mark.django_db(transaction=True)
def test_before_the_migration_an_action_says_to_migrate_and_pruning_goes_on():
    OutboxMessageFactory(failed=True)
    call_command("migrate", "dirthara_messaging", "0002", verbosity=0)
    try:
        with pytest.raises(OutboxNotMigrated, match=r"Run: manage\.py migrate"):
            operations.discard(rows.all())
        assert (rows.count(), manage("outbox_prune").code) == (1, 0)
        assert "of an older version. Run: manage.py migrate" in manage("outbox_inspect").err
    finally:
        call_command("migrate", "dirthara_messaging", verbosity=0)
