"""Starting, waking, pruning and staying within bounds."""

import logging
import random
import threading
from datetime import timedelta
from io import StringIO
from types import SimpleNamespace

import psutil
import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.utils import timezone

from dirthara_messaging import outbox, publish
from dirthara_messaging.conf import Policy
from dirthara_messaging.dispatcher.batch_size import BatchSize
from dirthara_messaging.store import Store, ordering, wakeup
from dirthara_messaging.testing.factories import OutboxMessageFactory
from dirthara_messaging.transports import Transport
from tests.support.outbox import commit, effects, rows, wait_for_deliveries
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db(transaction=True)


def dispatch(*arguments):
    output = StringIO()
    call_command("outbox_dispatch", "--once", *arguments, stdout=output)
    return output.getvalue()


def test_a_batch_size_and_a_worker_id_work_as_typed(broker):
    commit([Parcel(1)])
    assert "worker-1 serves default" in (output := dispatch("100", "worker-1"))
    assert "batches of up to 100" in output
    assert rows.delivered().get().worker == "worker-1"


def test_it_serves_only_the_destinations_asked_for(broker):
    commit([Parcel(1), Job(2)])
    dispatch("--destination", "local")
    assert (broker.numbers, effects()) == ([], [2])


@pytest.mark.parametrize(
    ("keys", "arguments", "reason"),
    [
        ({}, ["0"], "not a whole number from 1"),
        ({}, ["worker-1"], "not a whole number"),
        ({}, ["10", "a\x1b"], "printable"),
        ({}, ["--destination", "Remote"], 'Did you mean "remote"'),
        ({}, ["--database", "other"], '"other" has no outbox'),
        ({"ENABLED": False}, [], "The outbox is off"),
        ({"DESTINATIONS": {"remote": {"TRANSPORT": "none"}}}, ["--destination", "remote"], 'transport "none"'),
        ({"DESTINATIONS": {"remote": {"TRANSPORT": "log"}}, "ENVIRONMENT": "prod"}, [], "drops messages"),
        ({"BATCH": 1}, [], 'Did you mean "BATCH_SIZE"'),
    ],
)
def test_it_refuses_to_start_with_a_reason(configure, keys, arguments, reason):
    configure(**keys)
    with pytest.raises(CommandError, match=reason):
        dispatch(*arguments)


def test_it_refuses_to_start_when_everything_is_only_stored(configure, monkeypatch):
    monkeypatch.setattr("dirthara_messaging.registry.handlers.registrations", [])
    configure(ROUTES={Parcel: "archive"}, DESTINATIONS={"archive": {"TRANSPORT": "none"}})
    with pytest.raises(CommandError, match='routed to the transport "none"'):
        dispatch()


def test_it_points_a_test_case_to_drain_outbox():
    with transaction.atomic(), pytest.raises(CommandError, match="drain_outbox"):
        dispatch()


@pytest.mark.parametrize("arguments", [[], ["--once"]])
def test_a_missing_table_is_one_error_without_a_traceback(without_tables, spawn, arguments):
    dispatcher = spawn("outbox_dispatch", *arguments)
    assert dispatcher.wait(30) == 1
    assert "has no outbox table. Run: manage.py migrate" in dispatcher.output
    assert "Traceback" not in dispatcher.output


def test_rows_of_the_transport_none_are_never_claimed(configure):
    configure(DESTINATIONS={"remote": {"TRANSPORT": "none"}})
    commit([Parcel(1), Job(2)])
    dispatch()
    assert (rows.pending().get().destination, effects()) == ("remote", [2])


def test_the_transport_log_shows_ids_and_names_but_no_payload(configure, caplog):
    configure(DESTINATIONS={"remote": {"TRANSPORT": "log"}})
    caplog.set_level(logging.INFO)
    commit([Parcel(1, "confidential")])
    dispatch()
    assert f"testapp.Parcel {rows.delivered().get().message_id}" in caplog.text
    assert "confidential" not in caplog.text


class Meeting(Transport):
    barrier = threading.Barrier(8, timeout=20)

    def send(self, envelope):
        self.barrier.wait()


def test_concurrency_sends_that_many_at_once(configure):
    configure(DESTINATIONS={"remote": {"TRANSPORT": Meeting, "CONCURRENCY": 8}}, RETRY_SCHEDULE=[])
    commit(map(Parcel, range(8)))
    assert "Delivered 8, retried 0, failed 0" in dispatch()


def test_the_batch_size_grows_for_quick_sends_and_shrinks_for_slow_ones():
    batch_size = BatchSize(Policy(), pipelined=False)
    for _ in range(2):
        batch_size.observe(batch_size.limit, batch_size.limit * 1e-5)
    assert batch_size.limit == 500
    batch_size.observe(20, 2.0)
    assert batch_size.limit == 5


def test_the_batch_size_grows_for_a_distant_pipeline():
    batch_size = BatchSize(Policy(), pipelined=True)
    for _ in range(10):
        batch_size.observe(batch_size.limit, 1.0)
    assert batch_size.limit == 500


def test_a_claim_is_bounded_by_bytes():
    taken = ordering.choose([(row_id, None, 850_000, 0, "") for row_id in range(500)], ordering.Lanes(), 500).taken
    assert ordering.MAX_BATCH_BYTES <= len(taken) * 850_000 < ordering.MAX_BATCH_BYTES + 850_000


def test_the_death_of_any_thread_ends_the_process(monkeypatch):
    monkeypatch.setattr("dirthara_messaging.dispatcher.polling.having_rows", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call_command("outbox_dispatch", verbosity=0)
    wait_until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("outbox")])


@pytest.mark.only_on("postgresql")
def test_a_commit_wakes_the_dispatcher_without_a_poll(broker, configure, spawn):
    configure(POLL_SECONDS=3_600)
    commit([Parcel(0)])
    spawn("outbox_dispatch")
    wait_for_deliveries(1)
    for burst in (10, 10, 10, 100, 150, 200):
        # In a burst, most commits stay quiet and rely on the dispatcher's further looks.
        for number in range(burst):
            commit([Parcel(number)])
        wait_for_deliveries(rows.count(), timeout=10)


@pytest.mark.parametrize(
    ("gaps", "share"),
    [
        ((0.021, 1), (1, 1)),
        ((0, 0.015), (0, 0.06)),
        # A fifth of these commits fall in the short quiet. Few start a long one, since pauses soon follow.
        ((0, 0.1), (0.65, 0.8)),
    ],
)
def test_each_commit_falls_in_an_announced_quiet_and_only_a_busy_process_notifies_less(monkeypatch, gaps, share):
    chance, clock, quiet_until = random.Random(0), SimpleNamespace(now=1.0), []
    monkeypatch.setattr(wakeup, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(wakeup, "_quiet", {})
    monkeypatch.setattr(
        wakeup, "notify", lambda store, names, channel: quiet_until.append(clock.now + wakeup.QUIET_SECONDS[channel])
    )
    for _ in range(2_000):
        clock.now += chance.uniform(*gaps)
        wakeup._WakeUp(Store(connection), {"remote"})()
        assert clock.now < quiet_until[-1]
    assert share[0] <= len(quiet_until) / 2_000 <= share[1]


@pytest.mark.only_on("postgresql")
def test_a_wake_up_that_fails_disturbs_nothing(broker, monkeypatch, caplog):
    monkeypatch.setattr(wakeup, "CHANNEL", "")
    monkeypatch.setitem(wakeup.QUIET_SECONDS, "", 0)
    monkeypatch.setattr(wakeup, "_quiet", {})
    later_hooks = []
    with transaction.atomic():
        publish(Parcel(1))
        transaction.on_commit(lambda: later_hooks.append(rows.count()))
    dispatch()
    assert "Could not wake" in caplog.text
    assert (later_hooks, broker.numbers) == ([1], [1])


@pytest.mark.only_on("postgresql")
def test_one_wake_up_serves_a_whole_transaction():
    with transaction.atomic():
        for number in range(20):
            publish(Parcel(number))
        assert len(connection.run_on_commit) == 1


def test_a_retention_of_zero_deletes_on_delivery_but_remembers_dedup_keys(broker, configure):
    configure(RETENTION_SECONDS=0)
    commit([Parcel(1), Job(2)], key="k")
    with transaction.atomic():
        outbox.publish(Parcel(3), dedup_key="a")
    assert "Delivered 3" in dispatch()
    assert rows.delivered().get().deduplicated
    assert rows.count() == 1


def test_the_dispatcher_prunes_delivered_rows_past_their_time_and_nothing_else(broker, configure, spawn):
    configure(
        RETENTION_SECONDS=3_600,
        DEDUP_SECONDS=3 * 3_600,
        DESTINATIONS={"remote": {"TRANSPORT": "none"}, "forever": {"TRANSPORT": "none", "RETENTION_SECONDS": None}},
    )

    def row(hours, **fields):
        return OutboxMessageFactory(
            due_at=timezone.now() - timedelta(hours=hours), **{"destination": "remote"} | fields
        )

    kept = [
        row(0.5, delivered=True),
        row(2, delivered=True, deduplicated=True),
        row(9, delivered=True, destination="forever"),
        row(9, delivered=True, destination="known-to-newer-code"),
        row(9, failed=True),
        row(9, stale=True),
        row(9),
    ]
    row(2, delivered=True), row(4, delivered=True, deduplicated=True)

    spawn("outbox_dispatch")

    wait_until(lambda: rows.count() <= len(kept))
    assert list(rows.order_by("id")) == kept


@pytest.mark.slow
@pytest.mark.only_on("postgresql", "mysql")
def test_fifty_busy_destinations_stay_within_max_connections_and_all_move(configure, spawn):
    names = [f"busy-{number}" for number in range(50)]
    kinds = ["local", "tests.testapp.transports.ScriptedTransport"]
    destinations = {name: {"TRANSPORT": kinds[number % 2]} for number, name in enumerate(names)}
    configure(ROUTES={}, DESTINATIONS=destinations, MAX_CONNECTIONS=8)
    with transaction.atomic():
        for name in names:
            for number in range(200):
                outbox.OutboxPublisher(name).publish(Job(number, "sleep 0.05"))
    dispatcher = psutil.Process(spawn("outbox_dispatch").pid)
    open_at_once = []

    def all_have_moved():
        # The event loop has a pair of sockets of its own.
        open_at_once.append(len(dispatcher.net_connections("all")) - 2)
        return rows.delivered().values("destination").distinct().count() == 50

    wait_until(all_have_moved, timeout=60)

    assert 3 <= max(open_at_once) <= 8
    assert rows.delivered().filter(destination="busy-0").count() < 200


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_sqlite_lets_a_publisher_in_beside_two_dispatchers_and_a_slow_send(broker, spawn):
    commit([Parcel(-1, "sleep 2"), *(Job(number, "sleep 0.01") for number in range(600))])
    dispatchers = [spawn("outbox_dispatch"), spawn("outbox_dispatch")]
    published = 0
    while rows.delivered().filter(destination="local").count() < 600:
        with transaction.atomic():
            Effect.objects.create(number=-1)
            publish(Parcel(published))
        published += 1

    wait_for_deliveries(601 + published)

    assert sorted(broker.numbers) == list(range(-1, published))
    assert sorted(number for number in effects() if number >= 0) == list(range(600))
    assert not any("locked" in dispatcher.output for dispatcher in dispatchers)
