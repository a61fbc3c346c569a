"""Publishing in bulk, and from many processes at once."""

import time
from contextlib import nullcontext
from functools import partial
from itertools import count
from unittest import mock

from django.db import transaction

from dirthara_messaging import publish
from dirthara_messaging.store import wakeup

from ..contenders.outbox import Order
from ..contenders.raw_sql import RawSql
from ..harness.arrivals import payload
from ..harness.bench import check_delivery, checked_drain, dispatching
from ..harness.clock import Stopwatch

PUBLISHERS = 16


def _publish_rate(child, database, method, total, profile):
    database.empty()
    database.level()
    rate = 1 / child.call(method, range(total), profile)
    checked_drain(child, database, range(total), profile=None)
    return rate


def publish_many(bench, section):
    """publish_many against a loop of publish, and against COPY."""
    ours, floor = bench.database(), bench.database()
    outbox, raw = bench.outbox(ours), bench.child().host(RawSql, floor.settings)
    few, many = bench.size(2_000, 50), bench.size(20_000, 1_200)
    loop, bulk, copy = "a loop of publish", "publish_many", "raw COPY"
    runs = {
        loop: partial(_publish_rate, outbox, ours, "timed_publish", few, "publish"),
        bulk: partial(_publish_rate, outbox, ours, "timed_fill", many, "publish-many"),
        copy: partial(_publish_rate, raw, floor, "timed_fill", many, None),
    }
    _publish_rate(outbox, ours, "timed_fill", 20, None)
    table = section.table("Publish, commit excluded", "messages/s", bench.alternate(runs), baseline=loop)
    section.target("publish-many: against a loop of publish", table.ratio(bulk, loop), "at least", 10)
    section.distances["publish_many"] = table.ratio(copy, bulk)


_serials = count()


def _no_wake_up(store, destinations):
    pass


def _commit_until(end, counted_from, publisher, wake_up):
    """The numbers committed, and how many of them count. The monotonic clock is the same in every process."""
    numbers, counted = [], 0
    patch = nullcontext() if wake_up else mock.patch.object(wakeup, "after_commit", _no_wake_up)
    with patch, Stopwatch(f"publishers-wake-up-{wake_up}" if publisher == 0 else None):
        while (now := time.monotonic()) < end:
            numbers.append(1 + next(_serials) * PUBLISHERS + publisher)
            with transaction.atomic():
                publish(Order(**payload(numbers[-1])))
            counted += now >= counted_from
    return numbers, counted


def publishers(bench, section):
    """16 processes that publish and commit, with and without the wake-up."""
    database = bench.database()
    dispatcher, *children = bench.outboxes(1 + bench.size(PUBLISHERS, 3), database)
    committed = [0]

    def commit_rate(wake_up, lead_in, seconds):
        start = time.monotonic() + lead_in
        for publisher, child in enumerate(children):
            child.start(_commit_until, start + seconds, start, publisher, wake_up)
        results = [child.result() for child in children]
        committed.extend(number for numbers, _ in results for number in numbers)
        return sum(counted for _, counted in results) / seconds

    def compare(situation, *timing):
        database.level()
        on, off, timing = "wake-up on", "no wake-up", bench.size(timing, (0.1, 0.2))
        runs = {on: partial(commit_rate, True, *timing), off: partial(commit_rate, False, *timing)}
        title = f"{len(children)} publishers, {situation}"
        table = section.table(title, "commits/s", bench.alternate(runs), baseline=off)
        section.target(f"publishers: wake-up on against off, {situation}", table.ratio(on, off), "at least", 0.85)

    children[0].call("fill", committed)
    commit_rate(True, 0, 0.5)
    compare("no dispatcher", 0.3, 1)
    with dispatching(dispatcher, children[0]):
        # The lead-in outlasts a poll, so that a dispatcher which only polls does its share inside the clock.
        compare("a dispatcher running", 1, 2)
    check_delivery(dispatcher, committed)
