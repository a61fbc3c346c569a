"""Dispatchers that are killed, paused, stopped or stuck."""

import signal

import pytest
from django.core.management import call_command
from django.db import connection

from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.commands import manage
from tests.support.outbox import commit, effects, rows, wait_for_deliveries
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel
from tests.testapp.models import Effect


@pytest.mark.slow
def test_four_dispatchers_that_start_together_send_new_due_and_stale_rows_once(broker, spawn):
    for number in range(60):
        OutboxMessageFactory(message=Parcel(number), stale=number % 2 == 0, attempts=number % 3)
    commit(Parcel(number) for number in range(60, 2_000))

    dispatchers = [spawn("outbox_dispatch", 50) for _ in range(4)]

    wait_for_deliveries(2_000)
    assert [dispatcher.wait_for_output("serves").stop() for dispatcher in dispatchers] == [0] * 4
    assert sorted(broker.numbers) == list(range(2_000))


@pytest.mark.parametrize("key", [None, "k"])
def test_a_killed_dispatchers_rows_come_back_under_their_ids(broker, configure, spawn, tmp_path, key):
    """Row 2 is sent but not settled, row 3 is under way and row 4 is only claimed."""
    configure(LEASE_SECONDS=1)
    entered, gate = tmp_path / "entered", tmp_path / "gate"
    commit([Parcel(1), Parcel(2), Parcel(3, f"touch {entered}, wait {gate}"), Parcel(4)], key=key)
    doomed = spawn("outbox_dispatch")
    wait_until(entered.exists)
    doomed.kill()
    doomed.wait()
    gate.touch()

    spawn("outbox_dispatch")

    wait_for_deliveries(4)
    assert list(dict.fromkeys(broker.numbers)) == [1, 2, 3, 4]
    assert {arrival["id"] for arrival in broker.arrivals} == {str(row.message_id) for row in rows.all()}
    assert {arrival["attempt"] for arrival in broker.arrivals} == {1}


def test_a_killed_dispatchers_handlers_write_once(broker, configure, spawn, tmp_path):
    configure(LEASE_SECONDS=1)
    entered, gate = tmp_path / "entered", tmp_path / "gate"
    commit([Job(1), Job(2), Job(3, f"touch {entered}, wait {gate}"), Job(4)], key="k")
    doomed = spawn("outbox_dispatch")
    wait_until(entered.exists)
    doomed.kill()
    gate.touch()

    spawn("outbox_dispatch")

    wait_for_deliveries(4)
    assert effects() == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Parcel, Job])
def test_a_live_dispatcher_keeps_a_send_that_outlasts_its_lease(broker, configure, spawn, kind):
    configure(LEASE_SECONDS=2)
    for dispatcher in [spawn("outbox_dispatch"), spawn("outbox_dispatch")]:
        dispatcher.wait_for_output("serves")
    commit([kind(0, "sleep 4.5"), *(kind(number, "sleep 0.2") for number in range(1, 20))])

    wait_for_deliveries(20)

    assert sorted(broker.numbers + effects()) == list(range(20))
    assert set(rows.values_list("attempts", flat=True)) == {1}


@pytest.mark.slow
def test_a_dispatcher_that_was_paused_past_its_lease_changes_nothing_and_sends_no_more(
    broker, configure, spawn, tmp_path
):
    configure(LEASE_SECONDS=1)
    entered, gate, failing = tmp_path / "entered", tmp_path / "gate", tmp_path / "failing"
    commit([Parcel(0), Parcel(1, f"touch {entered}, wait {gate}, fail-while {failing}"), *map(Parcel, range(2, 10))])
    paused = spawn("outbox_dispatch")
    wait_until(entered.exists)
    paused.pause()
    gate.touch()
    spawn("outbox_dispatch")
    wait_for_deliveries(10)
    before = list(rows.order_by("id").values())

    failing.touch()
    paused.send_signal(signal.SIGCONT)
    paused.wait_for_output("has taken the row over")

    assert paused.stop() == 0
    assert list(rows.order_by("id").values()) == before
    assert sorted(broker.numbers) == list(range(10))


@pytest.mark.slow
@pytest.mark.only_on("postgresql", "mysql")
def test_a_handler_that_was_paused_past_its_lease_is_rolled_back(broker, configure, spawn, tmp_path):
    configure(LEASE_SECONDS=1)
    entered, gate = tmp_path / "entered", tmp_path / "gate"
    commit([Job(1, f"touch {entered}, wait {gate}")])
    paused = spawn("outbox_dispatch")
    wait_until(entered.exists)
    paused.pause()
    gate.touch()
    spawn("outbox_dispatch")
    wait_for_deliveries(1)

    paused.send_signal(signal.SIGCONT)

    assert paused.stop() == 0
    assert effects() == [1]
    assert "Delivered 0, retried 0, failed 0" in paused.output


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Job, Parcel])
def test_a_message_that_kills_the_process_fails_alone(broker, configure, spawn, kind):
    configure(LEASE_SECONDS=0.5, CONCURRENCY=2)
    commit(kind(number, "crash" if number == 4 else "") for number in range(10))
    started = [spawn("outbox_dispatch")]

    def restart_until_done():
        if started[-1].poll() is not None:
            started.append(spawn("outbox_dispatch"))
        return rows.failed().exists() and rows.delivered().count() == 9

    wait_until(restart_until_done, timeout=120)

    assert len(started) <= 6
    assert "MessageAbandoned" in rows.failed().get().last_error
    assert set(rows.delivered().values_list("attempts", flat=True)) == {1}
    assert sorted([*set(broker.numbers), *effects()]) == [0, 1, 2, 3, 5, 6, 7, 8, 9]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Job, Parcel])
def test_a_slow_abandoned_row_delays_no_other_and_is_not_blamed_for_anothers_crashes(
    broker, configure, spawn, tmp_path, kind
):
    destinations = {name: broker.destination() for name in ("remote", "slow", "other")}
    configure(LEASE_SECONDS=1, DESTINATIONS=destinations)
    entered, gate, armed = tmp_path / "entered", tmp_path / "gate", tmp_path / "armed"
    script = f"touch {entered}, wait {gate}"
    slow = OutboxMessageFactory(message=Parcel(0, script), destination="slow", stale=True, claims=4)
    dispatcher = spawn("outbox_dispatch")
    wait_until(entered.exists)

    OutboxMessageFactory(message=Parcel(1), destination="other", stale=True)
    wait_for_deliveries(1, timeout=20)
    commit([kind(2, f"touch {armed}, crash")])
    assert (dispatcher.wait(30), armed.exists()) == (1, True)

    rows.filter(payload__contains="crash").delete()
    gate.touch()
    spawn("outbox_dispatch")
    wait_for_deliveries(2)
    assert rows.delivered().get(pk=slow.pk).attempts == 1


def test_crashes_beside_other_work_never_fail_a_row(transactional_db):
    OutboxMessageFactory(message=Job(1), stale=True, claims=50)
    call_command("outbox_dispatch", once=True, verbosity=0)
    assert effects() == [1]


def test_a_row_whose_handler_committed_before_a_crash_is_delivered_and_can_be_replayed(configure, spawn, tmp_path):
    configure(LEASE_SECONDS=1)
    entered, gate = tmp_path / "entered", tmp_path / "gate"
    commit([Job(number, f"touch {entered}, wait {gate}" if number == 57 else "") for number in range(100)], key="k")
    doomed = spawn("outbox_dispatch")
    wait_until(entered.exists)
    doomed.kill()
    doomed.wait()
    gate.touch()
    assert rows.delivered().count() == len(effects()) == 57

    Effect.objects.all().delete()
    assert manage("outbox_replay", "--destination", "local", "--json").json["count"] == 57
    spawn("outbox_dispatch")

    wait_for_deliveries(100)
    assert effects() == list(range(100))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Parcel, pytest.param(Job, marks=pytest.mark.only_on("postgresql", "mysql"))])
def test_a_slow_send_holds_up_no_batch_mate(broker, configure, spawn, tmp_path, kind):
    configure(CONCURRENCY=2)
    gate = tmp_path / "gate"
    commit(kind(number, f"wait {gate}" if number == 300 else "") for number in range(600))
    spawn("outbox_dispatch")

    wait_for_deliveries(599, timeout=30)
    wait_until(lambda: rows.filter(lease_token__isnull=False).count() == 1)
    gate.touch()

    wait_for_deliveries(600)
    assert sorted(broker.numbers + effects()) == list(range(600))
    assert not rows.exclude(attempts=1)


def test_a_stop_finishes_the_send_under_way_and_releases_the_rest_unspent(broker, spawn, tmp_path):
    entered = tmp_path / "entered"
    commit([Parcel(0), Parcel(1, f"touch {entered}, sleep 1"), *map(Parcel, range(2, 20))])
    dispatcher = spawn("outbox_dispatch")
    wait_until(entered.exists)

    assert dispatcher.stop() == 0

    assert broker.numbers == [0, 1]
    assert list(rows.pending().values_list("attempts", "claims")) == [(0, 0)] * 18


@pytest.mark.parametrize("kind", [Job, Parcel])
@pytest.mark.parametrize("how", ["grace", "second signal"])
def test_a_stop_does_not_wait_for_ever_for_a_stuck_send(broker, spawn, tmp_path, kind, how):
    entered = tmp_path / "entered"
    commit([kind(0), kind(1), kind(2, f"touch {entered}, sleep 600"), kind(3)])
    dispatcher = spawn("outbox_dispatch", "--grace", 0.2 if how == "grace" else 600)
    wait_until(entered.exists)

    if how == "second signal":
        dispatcher.send_signal(signal.SIGINT)
    assert dispatcher.stop() == 0

    assert broker.numbers + effects() == [0, 1]
    assert list(rows.pending().values_list("attempts", "claims")) == [(0, 0)] * 2


@pytest.mark.parametrize("kind", [Job, Parcel])
def test_a_send_that_outlives_its_timeout_is_charged_and_ends_the_process(broker, configure, spawn, kind):
    configure(SEND_TIMEOUT=1.5, RETRY_SCHEDULE=[600])
    commit([kind(0), kind(1), kind(2, "sleep 600"), kind(3)])

    dispatcher = spawn("outbox_dispatch")

    assert dispatcher.wait(30) == 1
    assert "outlived SEND_TIMEOUT" in dispatcher.output
    stuck, rest = rows.pending().order_by("id")
    assert (stuck.attempts, stuck.last_error.partition(":")[0]) == (1, "dirthara_messaging.exceptions.SendTimeout")
    assert (rest.attempts, rest.claims, rows.delivered().count()) == (0, 0, 2)
    assert broker.numbers + effects() == [0, 1]


@pytest.mark.only_on("postgresql", "mysql")
def test_a_handler_stuck_inside_a_query_is_charged_too(broker, configure, spawn):
    configure(SEND_TIMEOUT=1, RETRY_SCHEDULE=[])
    commit([Job(1, "query-sleep 60")])

    assert spawn("outbox_dispatch").wait(30) == 1

    assert "SendTimeout" in rows.failed().get().last_error
    wait_until(lambda: not sleeping_queries(), timeout=10)


def sleeping_queries():
    query = {
        "postgresql": "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'",
        "mysql": "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'SELECT SLEEP%'",
    }
    with connection.cursor() as cursor:
        cursor.execute(query[connection.vendor])
        return cursor.fetchall()
