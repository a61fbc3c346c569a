import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import psutil
import pytest
from django.db import connection, connections, transaction
from django.dispatch import receiver
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dirthara_messaging import exceptions, outbox, publish
from dirthara_messaging.envelope import new_message_id
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.signals import message_published
from dirthara_messaging.store.insert import CallerGuard
from dirthara_messaging.testing import drain_outbox
from tests.support.memory import peak_memory
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel
from tests.testapp.models import Effect

PARCEL = "tests.testapp.messages.Parcel"


@pytest.fixture
def atomic(db):
    with transaction.atomic():
        yield


def test_a_row_describes_its_message(atomic, configure):
    configure(ROUTES={PARCEL: {"TO": "remote", "NAME": "post.parcel", "VERSION": 2, "KEY": "number"}})
    outbox.publish(Parcel(7, "é"), headers={"tenant": "a\0"})

    row = OutboxMessage.objects.pending().get()
    assert (row.destination, row.name, row.version, row.key) == ("remote", "post.parcel", 2, "7")
    assert (row.payload, row.size, row.headers) == ('{"number":7,"script":"é"}', 26, {"tenant": "a\0"})
    assert (row.message_id.version, row.attempts, row.last_error, row.state) == (7, 0, "", "pending")
    assert abs(row.created_at - timezone.now()) < timedelta(seconds=60)


def test_message_ids_are_distinct_version_7_uuids_in_time_order():
    ids = [new_message_id() for _ in range(2_000)]
    assert len(set(ids)) == 2_000
    assert all(str(UUID(each)) == each and UUID(each).version == 7 for each in ids)
    assert [each[:18] for each in ids] == sorted(each[:18] for each in ids)


def test_a_publish_is_one_statement(atomic, django_assert_num_queries):
    CallerGuard.migrated.clear()
    with django_assert_num_queries(1):
        publish(Parcel(1))


def test_a_savepoint_that_rolls_back_takes_its_message_along(atomic):
    with transaction.atomic():
        publish(Parcel(1))
        transaction.set_rollback(True)
    publish(Parcel(2))
    assert [envelope.payload for envelope in drain_outbox()] == [b'{"number":2,"script":""}']


@pytest.mark.parametrize("send", [publish, outbox.publish, lambda message: outbox.publish_many([message])])
def test_the_test_cases_own_transaction_does_not_count(db, send):
    with pytest.raises(exceptions.TransactionRequired, match=r"transaction\.atomic\(\)"):
        send(Parcel(1))


@pytest.mark.django_db(databases="__all__")
def test_a_transaction_on_a_database_without_an_outbox_does_not_count():
    with transaction.atomic(using="other"), pytest.raises(exceptions.TransactionRequired):
        publish(Parcel(1))
    with transaction.atomic(using="other"), pytest.raises(exceptions.InvalidOption, match='"other" has no outbox'):
        outbox.publish(Parcel(1), using="other")


@pytest.mark.django_db(databases="__all__")
def test_the_open_transaction_picks_the_outbox_and_two_need_using(configure):
    configure(DATABASES=["default", "other"])
    with transaction.atomic(using="other"):
        publish(Parcel(1))
        with transaction.atomic():
            with pytest.raises(exceptions.TransactionRequired, match="using="):
                publish(Parcel(2))
            outbox.publish(Parcel(3), using="other")
    assert (OutboxMessage.objects.count(), OutboxMessage.objects.using("other").count()) == (0, 2)


def test_a_transaction_managed_by_hand_counts(transactional_db):
    transaction.set_autocommit(False)
    try:
        publish(Parcel(1))
        transaction.rollback()
        outbox.publish_many(Parcel(number) for number in range(2_500))
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    assert OutboxMessage.objects.count() == 2_500


@pytest.mark.parametrize(
    ("message", "options", "error", "text"),
    [
        (Parcel("1"), {}, exceptions.UnserializableMessage, r"Parcel\.number"),
        (Parcel(1, "x" * 900_000), {}, exceptions.MessageTooLarge, "MAX_PAYLOAD_BYTES"),
        (Parcel(1), {"key": "k" * 5_000}, exceptions.InvalidOption, "limit of 1000 characters"),
        (Parcel(1), {"key": "a\0"}, exceptions.InvalidOption, "NUL"),
        (Parcel(1), {"key": "\ud800"}, exceptions.InvalidOption, "surrogate"),
        (Parcel(1), {"key": Effect()}, exceptions.InvalidOption, "Effect"),
        (Parcel(1), {"dedup_key": ""}, exceptions.InvalidOption, "empty"),
        (Parcel(1), {"headers": {"a": 1}}, exceptions.InvalidOption, "'a'"),
        (Parcel(1), {"headers": {"a": "\ud800"}}, exceptions.InvalidOption, "surrogate"),
        (Parcel(1), {"headers": {"a": "x" * 20_000}}, exceptions.MessageTooLarge, "16384"),
        (Parcel(1), {"delay": "soon"}, exceptions.InvalidOption, "timedelta"),
        (Parcel(1), {"delay": timedelta.max}, exceptions.InvalidOption, "ten years"),
        (Parcel(1), {"at": datetime(2030, 1, 1)}, exceptions.InvalidOption, "no time zone"),
        (Parcel(1), {"at": date(2030, 1, 1)}, exceptions.InvalidOption, "datetime"),
        (Parcel(1), {"at": datetime.now(UTC), "delay": 1}, exceptions.InvalidOption, "not both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_comes_before_any_sql_and_leaves_the_transaction_usable(atomic, message, options, error, text):
    with CaptureQueriesContext(connection) as queries, pytest.raises(error, match=text):
        outbox.publish(message, **options)
    assert len(queries) == 0
    publish(Parcel(2))
    assert OutboxMessage.objects.count() == 1


def test_publishing_raises_while_the_outbox_is_off(atomic, configure):
    configure(ENABLED=False)
    with pytest.raises(exceptions.OutboxDisabled):
        publish(Parcel(1))


@pytest.mark.parametrize("options", [{}, {"dedup_key": "a"}])
def test_a_missing_table_is_named_and_leaves_the_transaction_usable(without_tables, options):
    CallerGuard.migrated.clear()
    with transaction.atomic():
        with pytest.raises(exceptions.OutboxNotMigrated, match=r"manage\.py migrate"):
            outbox.publish(Parcel(1), **options)
        Effect.objects.create(number=1)
    assert Effect.objects.count() == 1


def test_a_large_payload_and_a_long_key_arrive_whole(atomic):
    text, key = "'\\\0😀%s" * 50_000 + "x" * 100_000, "😀" * 1_000
    outbox.publish(Parcel(1, text), key=key)
    (envelope,) = drain_outbox()
    assert 840_000 < len(envelope.payload) < 900_000
    assert (envelope.payload.decode(), envelope.key) == (OutboxMessage.objects.get().payload, key)
    assert envelope.payload.decode().count("😀") == 50_000


def test_keys_that_a_collation_would_fold_stay_distinct(atomic):
    keys = ["abc", "ABC", "abc ", "äbc"]
    outbox.publish(Job(0, "permanent"), key="abc")
    for number, key in enumerate(keys, 1):
        outbox.publish(Job(number), key=key, dedup_key=key)
    with pytest.raises(exceptions.PermanentFailure):
        drain_outbox()
    drain_outbox()
    assert list(OutboxMessage.objects.delivered().order_by("id").values_list("key", flat=True)) == keys[1:]


@pytest.mark.parametrize(
    ("key", "text"),
    [(7, "7"), (UUID(int=1), str(UUID(int=1))), (Decimal("1.50"), "1.5"), (("a", 1), '["a","1"]'), ("", None)],
)
def test_a_key_is_stored_as_text(atomic, key, text):
    outbox.publish(Parcel(1), key=key)
    assert OutboxMessage.objects.get().key == text


@pytest.mark.parametrize("how", ["delay", "at"])
def test_a_delayed_message_waits_for_its_time_and_holds_no_key(atomic, how):
    option = {"delay": timedelta(hours=1)} if how == "delay" else {"at": timezone.localtime() + timedelta(hours=1)}
    outbox.publish(Job(1), key="k", **option)
    outbox.publish(Job(2), key="k")

    drain_outbox(advance=timedelta(minutes=59))
    assert list(Effect.objects.values_list("number", flat=True)) == [2]
    drain_outbox(advance=timedelta(minutes=1))
    assert Effect.objects.count() == 2


def test_a_time_in_the_past_is_due_now(atomic):
    outbox.publish(Parcel(1), at=timezone.now() - timedelta(days=400))
    assert timezone.now() - OutboxMessage.objects.get().due_at < timedelta(seconds=60)
    assert len(drain_outbox()) == 1


def test_a_repeated_dedup_key_is_a_no_op_for_its_type(atomic):
    outbox.publish(Parcel(1), dedup_key="a")
    outbox.publish(Parcel(2), dedup_key="a")
    outbox.publish(Job(3), dedup_key="a")
    assert [envelope.payload for envelope in drain_outbox()] == [b'{"number":1,"script":""}']
    outbox.publish(Parcel(4), dedup_key="a")
    assert (drain_outbox(), Effect.objects.count()) == ([], 1)


@pytest.mark.parametrize("names", [("old", "new"), ("new", "old")])
def test_a_dedup_key_is_still_a_repeat_after_a_rename(atomic, configure, names):
    for number, (name, alias) in enumerate([names, reversed(names)]):
        configure(ROUTES={PARCEL: {"TO": "remote", "NAME": name, "ALIASES": ["oldest", alias]}})
        outbox.publish(Parcel(number), dedup_key="same")
        outbox.publish(Parcel(number + 10), dedup_key=number)
    assert [json.loads(envelope.payload)["number"] for envelope in drain_outbox()] == [0, 10, 11]


@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize("rolls_back", [True, False])
def test_rivals_for_a_dedup_key_all_commit_and_one_message_is_announced(transactional_db, rolls_back):
    announced = []

    @receiver(message_published)
    def note(envelope, **kwargs):
        announced.append(envelope.payload.decode())

    started = threading.Semaphore(0)

    def publish_too(number):
        try:
            with transaction.atomic():
                Effect.objects.create(number=number)
                started.release()
                outbox.publish(Parcel(number), dedup_key="a")
        finally:
            connections.close_all()

    def waiters():
        queries = {
            "postgresql": "SELECT COUNT(*) FROM pg_locks WHERE NOT granted AND locktype = 'transactionid'",
            "mysql": "SELECT COUNT(*) FROM information_schema.processlist WHERE db = DATABASE()"
            " AND (info LIKE 'SELECT GET_LOCK%' OR info LIKE 'INSERT INTO dirthara%')",
        }
        with connection.cursor() as cursor:
            cursor.execute(queries[connection.vendor])
            return cursor.fetchone()[0]

    with ThreadPoolExecutor(7) as pool, transaction.atomic():
        outbox.publish(Parcel(0), dedup_key="a")
        futures = [pool.submit(publish_too, number) for number in range(7)]
        wait_until(lambda: waiters() >= 7)
        transaction.set_rollback(rolls_back)

    message_published.disconnect(note)
    assert [future.exception() for future in futures] == [None] * 7
    assert (Effect.objects.count(), OutboxMessage.objects.count()) == (7, 1)
    assert announced == [OutboxMessage.objects.get().payload]


def test_publish_many_keeps_order_routes_and_options(atomic):
    text = "tab\t newline\n backslash\\ \\N %s"
    outbox.publish_many((Parcel(n, text) if n % 2 else Job(n) for n in range(2_100)), key=text, headers={"a": text})
    rows = list(OutboxMessage.objects.order_by("id"))
    assert [row.destination for row in rows] == ["local", "remote"] * 1_050
    assert [row.payload.split(",")[0] for row in rows] == [f'{{"number":{n}' for n in range(2_100)]
    assert {(row.key, row.headers["a"], row.in_order) for row in rows} == {(text, text, True)}


@pytest.mark.parametrize("good", [0, 5, 2_500])
def test_publish_many_writes_all_or_nothing(atomic, good):
    with pytest.raises(exceptions.UnserializableMessage):
        outbox.publish_many([*map(Parcel, range(good)), Parcel(None)])
    outbox.publish_many([])
    assert OutboxMessage.objects.count() == 0


def test_publish_many_takes_a_generator_that_reads_the_database(atomic):
    Effect.objects.bulk_create(Effect(number=number) for number in range(2_500))
    outbox.publish_many(Parcel(effect.number) for effect in Effect.objects.iterator(chunk_size=100))
    assert OutboxMessage.objects.count() == 2_500


def test_publish_many_needs_bounded_memory(atomic):
    with peak_memory() as peak:
        outbox.publish_many(Parcel(number, "x" * 100_000) for number in range(400))
    assert OutboxMessage.objects.count() == 400
    assert peak.bytes < 15_000_000


@pytest.mark.parametrize("rolls_back", [False, True])
def test_publish_many_needs_bounded_memory_and_leaves_no_file_open_when_someone_listens(transactional_db, rolls_back):
    heard = []

    @receiver(message_published)
    def note(envelope, **kwargs):
        message = json.loads(envelope.payload)
        heard.append((message["number"], len(message["script"]), envelope.key))

    connection.ensure_connection()
    before = psutil.Process().num_fds()
    with peak_memory() as peak, transaction.atomic():
        outbox.publish_many((Parcel(number, "x" * 100_000) for number in range(400)), key="k")
        transaction.set_rollback(rolls_back)
    message_published.disconnect(note)

    assert heard == ([] if rolls_back else [(number, 100_000, "k") for number in range(400)])
    assert peak.bytes < 25_000_000
    assert psutil.Process().num_fds() <= before


def test_an_outbox_publisher_serves_one_destination(atomic):
    outbox.OutboxPublisher("remote").publish(Job(1))
    assert OutboxMessage.objects.get().destination == "remote"
    with pytest.raises(exceptions.ConfigurationError, match='Did you mean "remote"'):
        outbox.OutboxPublisher("remot").publish(Job(1))
