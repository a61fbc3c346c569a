"""Failed attempts, outages and blocked keys."""

import time
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction

from dirthara_messaging import operations, outbox
from dirthara_messaging.models import OutboxDestination
from dirthara_messaging.schema import Phase
from dirthara_messaging.transports import Transport, TransportUnavailable
from tests.support.broker import Broker
from tests.support.outbox import commit, rows, wait_for_deliveries
from tests.support.waiting import wait_until
from tests.testapp.messages import Parcel

pytestmark = pytest.mark.django_db(transaction=True)

both_kinds = pytest.mark.parametrize("transport", ["ScriptedTransport", "PipelinedTransport"])


def dispatch():
    call_command("outbox_dispatch", once=True, verbosity=0)


def seconds_until_due(row):
    row.refresh_from_db()
    return (row.due_at - row.created_at).total_seconds()


def test_n_entries_of_the_schedule_allow_n_plus_one_attempts(broker, configure):
    configure(RETRY_SCHEDULE=[0, 0])
    commit([Parcel(1, "fail 2"), Parcel(2, "fail 3")])
    dispatch()
    assert list(rows.order_by("id").values_list("phase", "attempts")) == [(Phase.DELIVERED, 3), (Phase.FAILED, 3)]
    assert "RuntimeError: scripted failure on attempt 3\n\nTraceback" in rows.failed().get().last_error


def test_retries_are_jittered_below_the_schedule_unless_the_error_picks_the_time(broker, configure):
    configure(RETRY_SCHEDULE=[10_000])
    commit([Parcel(0, "later 500"), Parcel(1, "permanent"), *(Parcel(number, "fail") for number in range(2, 22))])
    dispatch()
    chosen, *scheduled = map(seconds_until_due, rows.pending().order_by("id"))
    assert 500 <= chosen < 560
    assert 8_000 <= min(scheduled) < max(scheduled) - 100 < 10_000
    assert rows.failed().get().attempts == 1


def test_a_good_row_behind_two_batches_of_bad_ones_goes_in_the_same_run(broker, configure):
    configure(BATCH_SIZE=20, RETRY_SCHEDULE=[600])
    commit([*(Parcel(number, "fail") for number in range(40)), Parcel(40)])
    dispatch()
    assert broker.numbers == [40]
    assert set(rows.values_list("attempts", flat=True)) == {1}


@both_kinds
@pytest.mark.parametrize("action", [operations.retry, operations.discard], ids=["retry", "discard"])
def test_a_failed_row_holds_its_key_alone_until_it_is_retried_or_discarded(
    broker, configure, tmp_path, transport, action
):
    configure(DESTINATIONS={"remote": broker.destination(transport)}, RETRY_SCHEDULE=[])
    (failing := tmp_path / "failing").touch()
    commit([Parcel(0), Parcel(1, f"fail-while {failing}"), *map(Parcel, range(2, 700))], key="blocked")
    commit([Parcel(-1)], key="free")
    commit([Parcel(-2)])
    dispatch()
    assert sorted(broker.numbers) == [-2, -1, 0]
    assert set(rows.pending().values_list("phase", "attempts")) == {(Phase.HELD, 0)}

    failing.unlink()
    assert action(rows.failed()) == 1
    dispatch()

    assert broker.numbers[3:] == list(range(1 if action is operations.retry else 2, 700))


@pytest.mark.slow
def test_another_keys_row_does_not_wait_for_a_long_queue_to_be_held(broker, configure, spawn):
    configure(RETRY_SCHEDULE=[])
    commit([Parcel(0, "fail")], key="blocked")
    dispatch()
    commit(map(Parcel, range(1, 100_001)), key="blocked")
    commit([Parcel(-1)], key="free")

    spawn("outbox_dispatch")

    wait_for_deliveries(1)
    held_meanwhile = rows.filter(phase=Phase.HELD).count()
    wait_until(lambda: not rows.filter(phase=Phase.READY).exists(), timeout=120)
    assert broker.numbers == [-1]
    assert held_meanwhile < 50_000


@pytest.mark.slow
@both_kinds
def test_an_outage_longer_than_the_schedule_costs_nothing_and_delays_nobody_else(
    broker, configure, spawn, tmp_path, transport
):
    other = Broker(tmp_path / "other")
    configure(DESTINATIONS={"remote": broker.destination(transport), "other": other.destination()}, RETRY_SCHEDULE=[0])
    broker.go_down()
    with transaction.atomic():
        for number in range(100):
            outbox.publish(Parcel(number), key=number % 10)
    dispatcher = spawn("outbox_dispatch")
    wait_until(lambda: broker.probes)
    started = time.monotonic()
    wait_until(lambda: len(broker.probes) >= 4)
    with transaction.atomic():
        outbox.OutboxPublisher("other").publish(Parcel(-1))
    wait_until(lambda: other.numbers == [-1])
    assert time.monotonic() - started > 2
    assert len({probe["number"] for probe in broker.probes[:4]}) == 4
    assert "the test broker is down" in OutboxDestination.objects.get(down_since__isnull=False).last_error

    broker.come_back()

    wait_for_deliveries(101)
    assert set(rows.values_list("attempts", flat=True)) == {1}
    assert all([n for n in broker.numbers if n % 10 == key] == list(range(key, 100, 10)) for key in range(10))
    assert not OutboxDestination.objects.filter(down_since__isnull=False).exists()
    assert (dispatcher.output.count("is down: "), dispatcher.output.count("is back after")) == (1, 1)


def test_once_does_not_wait_out_an_outage(broker):
    broker.go_down()
    commit(map(Parcel, range(50)))
    with pytest.raises(CommandError, match="Down: remote"):
        dispatch()
    assert len(broker.probes) <= 3
    assert set(rows.pending().values_list("attempts", "claims")) == {(0, 0)}
    broker.come_back()
    dispatch()
    assert broker.numbers == list(range(50))


@both_kinds
@pytest.mark.parametrize("place", [0, 5, 9])
def test_a_row_that_always_draws_an_outage_is_charged_and_the_rest_flow(broker, configure, spawn, transport, place):
    configure(DESTINATIONS={"remote": broker.destination(transport)}, RETRY_SCHEDULE=[600])
    commit(Parcel(number, "outage" if number == place else "") for number in range(10))
    spawn("outbox_dispatch")
    wait_for_deliveries(9)
    commit([Parcel(10)])

    wait_for_deliveries(10)
    wait_until(lambda: rows.pending().filter(attempts=1).exists())
    assert set(rows.delivered().values_list("attempts", flat=True)) == {1}


class RateLimited(Transport):
    """Takes one message, then tells the next to wait."""

    calls = 0

    def send(self, envelope):
        self.calls += 1
        if self.calls % 2 == 0:
            raise TransportUnavailable("slow down", retry_after=0.1)


def test_a_destination_that_asks_for_pauses_charges_no_row(broker, configure, spawn):
    configure(DESTINATIONS={"remote": {"TRANSPORT": f"{__name__}.RateLimited"}}, RETRY_SCHEDULE=[])
    commit(map(Parcel, range(6)))
    spawn("outbox_dispatch")
    wait_for_deliveries(6)
    assert set(rows.values_list("attempts", flat=True)) == {1}


def test_a_silent_destination_delays_no_other(broker, configure, spawn, tmp_path):
    silent = {f"silent-{number}": {"TRANSPORT": "tests.testapp.transports.ScriptedTransport"} for number in range(6)}
    configure(DESTINATIONS={"remote": broker.destination(), **silent}, MAX_CONNECTIONS=4)
    with transaction.atomic():
        for name in silent:
            outbox.OutboxPublisher(name).publish(Parcel(0, "sleep 600"))
    spawn("outbox_dispatch")
    wait_until(lambda: rows.processing().count() == 6)
    commit([Parcel(1)])
    wait_until(lambda: broker.numbers == [1])


class Careless(Transport):
    def send(self, envelope): ...

    def send_batch(self, envelopes):
        return None


class Asynchronous(Transport):
    async def send(self, envelope):
        raise RuntimeError("it ran")


@pytest.mark.parametrize(("transport", "reason"), [(Careless, "must return"), (Asynchronous, "it ran")])
def test_nothing_counts_as_delivered_without_an_outcome(configure, transport, reason):
    configure(DESTINATIONS={"remote": {"TRANSPORT": transport}}, RETRY_SCHEDULE=[])
    commit([Parcel(1)])
    dispatch()
    assert reason in rows.failed().get().last_error


def test_a_delayed_row_goes_when_its_time_has_come(broker, spawn):
    spawn("outbox_dispatch").wait_for_output("serves")
    commit([Parcel(1)], delay=timedelta(seconds=0.5))
    wait_for_deliveries(1)
    assert seconds_until_due(rows.get()) >= 0.5
