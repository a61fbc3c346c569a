"""Rows that draw an outage themselves, and destinations that ask for a wait."""

import math
import random
from contextlib import suppress
from types import SimpleNamespace

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from dirthara_messaging import outbox
from dirthara_messaging.destinations import all_destinations
from dirthara_messaging.destinations.batch import Batch
from dirthara_messaging.dispatcher import outage as outage_module
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.store import Store, probe
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.transports import TransportUnavailable
from tests.support.outbox import rows, wait_for_deliveries
from tests.support.waiting import wait_until
from tests.testapp.messages import Parcel

pytestmark = pytest.mark.django_db(transaction=True)

# "x" is a message that always draws an outage, and "." is a good one.
QUEUES = {
    "first": "x" * 10 + "." * 100,
    "last": "." * 100 + "x" * 10,
    "both ends": "x" * 10 + "." * 100 + "x" * 10,
    "scattered": ("x" + "." * 10) * 10,
}


def publish(queue, keys=lambda number: None):
    with transaction.atomic():
        for number, kind in enumerate(queue):
            outbox.publish(Parcel(number, "outage" if kind == "x" else ""), key=keys(number))


@pytest.mark.parametrize("transport", ["ScriptedTransport", "PipelinedTransport"])
def test_ten_refused_rows_spend_attempts_while_a_hundred_behind_them_flow(broker, configure, spawn, transport):
    configure(DESTINATIONS={"remote": broker.destination(transport)}, RETRY_SCHEDULE=[])
    publish(QUEUES["first"])
    spawn("outbox_dispatch")
    wait_for_deliveries(100, timeout=20)
    wait_until(lambda: rows.failed().count() == 10)
    assert set(rows.values_list("attempts", flat=True)) == {1}


def test_runs_with_once_get_past_refused_rows_at_both_ends(broker, configure):
    configure(RETRY_SCHEDULE=[600])
    publish("xx" + "." * 50 + "xx")
    for _ in range(10):
        with suppress(CommandError):
            call_command("outbox_dispatch", once=True, verbosity=0)
        if len(broker.numbers) == 50:
            break
    assert sorted(broker.numbers) == list(range(2, 52))


class Simulation:
    """A worker's loop on the real table, under a clock that the test moves."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(outage_module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.outage = outage_module.Outage("remote")
        self.claimer, self.store = Claimer(Scope("remote"), "tests", "worker", 30), Store(connection)
        self.answer = lambda envelope: TransportUnavailable("no") if b"outage" in envelope.payload else None
        self.sent_at = []

    def run(self, seconds, tick=1):
        until = self.now + seconds
        while self.now < until:
            self.now += 0.001 if self.step() else tick

    def step(self):
        if self.outage.is_paused:
            return False
        self.claimer.rewind()
        if self.outage.since is None:
            claim = self.claimer.claim(self.store, 50)
        else:
            claim = self.outage.claim_probe(self.claimer, self.store)
        if claim:
            claim.leased_at = self.now
            batch = Batch(claim, all_destinations(get_catalog())["remote"])
            self.send(batch)
            self.outage.judge(batch)
            batch.settle(self.store)
        return bool(claim)

    def send(self, batch):
        for index, envelope in enumerate(batch.claim.envelopes):
            self.sent_at.append(self.now)
            if error := self.answer(envelope):
                batch.outages[index] = error
                return
            batch.delivered.append(index)


@pytest.fixture
def simulation(monkeypatch, broker, configure):
    configure(RETRY_SCHEDULE=[600])
    monkeypatch.setattr(probe, "random", random.Random(1))
    return Simulation(monkeypatch)


@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.parametrize("keyed", [False, True])
def test_good_rows_flow_within_seconds_wherever_the_refused_ones_are(simulation, queue, keyed):
    publish(QUEUES[queue], lambda number: number if keyed else None)
    simulation.run(10)
    assert rows.delivered().count() == 100
    assert set(rows.delivered().values_list("attempts", flat=True)) == {1}


def test_probes_keep_each_keys_order_and_pass_over_the_rows_behind_a_refused_one(simulation):
    publish("x" + "." * 60, lambda number: "good" if 1 <= number <= 30 else "bad")
    simulation.run(1)
    delivered = list(rows.delivered().order_by("delivered_at", "id").values_list("key", "id"))
    assert delivered == sorted(rows.filter(key="good").values_list("key", "id"))


def test_a_new_row_goes_within_seconds_although_refused_rows_have_waited_for_long(simulation):
    publish("x" * 10)
    simulation.run(300, tick=5)
    assert not rows.filter(attempts__gt=0).exists()
    publish(".")
    simulation.run(3)
    assert rows.delivered().count() == 1


def test_a_long_outage_is_probed_seldom_and_a_brief_return_costs_one_attempt(simulation):
    publish("." * 100)
    simulation.answer = lambda envelope: TransportUnavailable("down")
    simulation.run(400)
    assert 8 <= sum(moment > 200 for moment in simulation.sent_at) <= 9
    answers = iter([None])
    simulation.answer = lambda envelope: next(answers, TransportUnavailable("down again"))
    simulation.run(100)
    assert (rows.delivered().count(), rows.pending().filter(attempts=1).count()) == (1, 1)


@pytest.mark.parametrize(("asked", "waited"), [(90, 90), (3_600, 3_600), (86_400, 3_600), (math.nan, 0.4), (0, 0.4)])
def test_a_wait_is_honoured_up_to_an_hour_also_for_new_rows(simulation, asked, waited):
    publish(".")
    answers = iter([TransportUnavailable("busy", retry_after=asked)])
    simulation.answer = lambda envelope: next(answers, None)
    simulation.step()
    publish(".")
    simulation.now = waited - 0.01
    assert not simulation.step()
    simulation.run(2)
    assert list(rows.delivered().values_list("attempts", flat=True)) == [1, 1]


def test_a_row_that_always_draws_a_wait_comes_to_wait_alone(simulation):
    publish("x" + "." * 20)
    simulation.answer = lambda each: TransportUnavailable("busy", retry_after=5) if b"outage" in each.payload else None
    simulation.run(15)
    row = rows.pending().get()
    assert (row.attempts, simulation.outage.since) == (1, None)
    assert "busy" in row.last_error
    assert 5 <= (row.due_at - row.created_at).total_seconds() < 60


def test_a_queue_that_keeps_filling_up_charges_no_row(simulation):
    def take_three(batch):
        batch.delivered += range(len(batch.claim.ids))[:3]
        batch.outages |= {index: TransportUnavailable("full") for index in range(3, len(batch.claim.ids))}

    publish("." * 39)
    simulation.send = take_three
    simulation.run(15)
    assert list(rows.delivered().values_list("attempts", flat=True)) == [1] * 39
