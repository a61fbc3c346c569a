"""A dispatcher with nothing to do: how soon it reacts, and what it costs."""

import random
import time

import psutil
from django.db import transaction

from dirthara_messaging import publish

from ..contenders.outbox import NoOpTransport, Order, as_event
from ..harness import statements
from ..harness.arrivals import BenchmarkError, arrived, payload
from ..harness.bench import check_delivery, dispatching
from ..report.results import percentile
from .draining import dispatch_events

_arrived_at = {}


class StampingTransport(NoOpTransport):
    def send(self, envelope):
        now = time.monotonic()
        super().send(envelope)
        _arrived_at[arrived[-1]] = now


def _arrival_times():
    return _arrived_at


def _publish_now_and_then(numbers):
    """When each commit ended, and how long each publish and commit took. The pauses let the dispatcher fall idle."""
    committed_at, took, pauses = [], [], random.Random(0)
    for number in numbers:
        time.sleep(pauses.uniform(0.04, 0.06))
        started = time.monotonic()
        with transaction.atomic():
            # The first hook runs before the wake-up, so the wake-up is inside the latency.
            transaction.on_commit(lambda: committed_at.append(time.monotonic()))
            publish(Order(**payload(number)))
        took.append(time.monotonic() - started)
    return committed_at, took


def latency(bench, section):
    """From a commit to the transport of an idle dispatcher in another process."""
    database, each_round, rounds = bench.database(), bench.size(100, 10), bench.rounds()
    sink = {"sink": {"TRANSPORT": f"{__name__}.StampingTransport"}}
    dispatcher, publisher = bench.outboxes(2, database, DESTINATIONS=sink)
    numbers = range(4 * each_round * rounds)
    sparse, dense = numbers[: each_round * rounds], numbers[each_round * rounds :]
    in_a_loop = [publisher.call("timed_publish_and_commit", dense[first::rounds]) for first in range(rounds)]
    database.level()
    with dispatching(dispatcher, publisher):
        committed_at, took = publisher.call(_publish_now_and_then, sparse)
    check_delivery(dispatcher, numbers)
    arrived_at = dispatcher.call(_arrival_times)
    delays = [arrived_at[number] - moment for number, moment in zip(sparse, committed_at, strict=True)]

    def medians(values):
        return [percentile(values[first : first + each_round], 50) for first in sparse[::each_round]]

    middle, baseline = "commit to transport, median", "publish and commit, in a loop"
    samples = {
        middle: medians(delays),
        f"commit to transport, 99th percentile of {len(delays)}": [percentile(delays, 99)],
        baseline: in_a_loop,
        "publish and commit, after a pause": medians(took),
    }
    table = section.table("Latency", "ms", samples, scale=1e3, baseline=baseline)
    section.target("latency: median against one publish and commit", table.ratio(middle, baseline), "at most", 5)


def idle(bench, section):
    """The processor time and statements of an idle dispatcher with 20 destinations."""
    # Long enough to include the chores that come every 30 seconds.
    database, seconds = bench.database(), bench.size(30, 2.5)
    dispatcher, publisher = bench.outboxes(2, database, **as_event(20))
    process = psutil.Process(dispatcher.process.pid)
    dispatcher.call(statements.start_counting)
    publisher.call(dispatch_events, [0])
    with dispatching(dispatcher, publisher):
        time.sleep(bench.size(2, 0.5))
        start, used = time.monotonic(), sum(process.cpu_times()[:2])
        time.sleep(seconds)
        end, used = time.monotonic(), sum(process.cpu_times()[:2]) - used
    check_delivery(dispatcher, [0], times=20)
    sent = dispatcher.call(statements.between, start, end)
    if not sent:
        raise BenchmarkError("A dispatcher polls, yet no statement was counted: the counter no longer sees them.")
    section.target(f"idle: share of a core over {seconds} s", 100 * used / (end - start), "under", 1, unit="%")
    section.target("idle: statements a second", sent / (end - start), "at most", 2, unit="")
