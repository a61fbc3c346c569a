"""The drain as backlogs, tables and payloads grow. The dispatcher does no publishing, so its memory is its own."""

import secrets
import time
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from statistics import median

from django.db import transaction

from dirthara_messaging import outbox
from dirthara_messaging.schema import MESSAGE_TABLE, Phase

from ..contenders.outbox import Order, routed
from ..harness.arrivals import BenchmarkError, arrived, payload
from ..harness.bench import check_delivery, checked_drain
from ..harness.databases import Database
from ..harness.watch import Memory


def _pair(bench, database):
    publisher, dispatcher = bench.outboxes(2, database)
    dispatcher.call("drain")
    return publisher, dispatcher


def _drain(publisher, dispatcher, database, count, profile, *, fill="fill", keep_rows=False):
    if not keep_rows:
        database.empty()
    publisher.call(fill, range(count))
    return checked_drain(dispatcher, database, range(count), profile=profile)


def backlog(bench, section):
    """Ten times the backlog: the rate and the memory."""
    database, count = bench.database(), bench.size(30_000, 300)
    publisher, dispatcher = _pair(bench, database)
    memory = Memory(dispatcher)
    runs = {
        f"{size:,} due": partial(_drain, publisher, memory, database, size, f"backlog-{size}")
        for size in (count, 10 * count)
    }
    small, large = runs
    table = section.table("Drain", "messages/s", bench.alternate(runs, rounds=2), baseline=small)
    section.target("backlog: the rate with ten times as many", table.ratio(large, small), "at least", 0.8)
    memory.judge(section, "backlog: ten times as many")


def _endure(bench, section, publisher, dispatcher, database, count):
    publisher.call("fill", range(count))
    database.level()
    last = f"SELECT phase FROM {MESSAGE_TABLE} ORDER BY id DESC LIMIT 1"
    memory, sessions, started = Memory(dispatcher), [], time.monotonic()
    dispatcher.call("disconnect")
    others = database.sessions()
    dispatcher.start("serve")
    while database.value(last) != Phase.DELIVERED and not dispatcher.is_done(wait=bench.size(0.1, 0.002)):
        memory.sample()
        sessions.append(database.sessions() - others)
    seconds = time.monotonic() - started
    dispatcher.process.terminate()
    dispatcher.result()
    check_delivery(dispatcher, range(count))
    section.table(f"One dispatcher, {count:,} messages", "messages/s", {"drain": [count / seconds]})
    # The benchmark's own record of arrivals grows evenly in that process, and is taken off.
    record = arrived.itemsize * count / 1e6
    megabytes = [value - record * index / len(sessions) for index, value in enumerate(memory.samples)]
    tenth = max(1, len(sessions) // 10)
    early, late = slice(tenth, 2 * tenth), slice(-tenth, None)
    used = {"second tenth": [median(megabytes[early])], "last tenth": [median(megabytes[late])]}
    table = section.table("Its memory", "MB", used, baseline="second tenth")
    section.target("million: memory in the last tenth against the second", table.ratio(*reversed(used)), "at most", 1.1)
    first_half = max(sessions[: len(sessions) // 2])
    section.target(
        "million: connections at the end against the first half", max(sessions[late]), "at most", first_half, ""
    )
    memory.judge(section, "million: a million due")


def million(bench, section):
    """One dispatcher's memory and connections over a million messages, then its rate beside those delivered rows."""
    count, rows = bench.size(30_000, 300), bench.size(1_000_000, 10_000)
    full, bare = bench.database(), bench.database()
    publisher, dispatcher = _pair(bench, full)
    _endure(bench, section, publisher, dispatcher, full, rows)
    memory, (bare_publisher, bare_dispatcher) = Memory(dispatcher), _pair(bench, bare)
    runs = {
        "an empty table": partial(_drain, bare_publisher, Memory(bare_dispatcher), bare, count, "drain"),
        f"{rows:,} delivered rows": partial(_drain, publisher, memory, full, count, "beside-delivered", keep_rows=True),
    }
    empty, crowded = runs
    table = section.table(f"Drain of {count:,}", "messages/s", bench.alternate(runs), baseline=empty)
    section.target("million: the rate beside a million delivered", table.ratio(crowded, empty), "at least", 0.8)
    memory.judge(section, "million: a million delivered")


def _fill_large(numbers):
    # Random text, so that the database cannot make it small.
    note = secrets.token_urlsafe(850_000)[:850_000]
    with transaction.atomic():
        outbox.publish_many(Order(**payload(number) | {"note": note}) for number in numbers)


def large(bench, section):
    """Payloads of 850 KB, more of them than one batch: the rate and the memory."""
    database, count = bench.database(), bench.size(600, 8)
    publisher, dispatcher = _pair(bench, database)
    memory = Memory(dispatcher)
    runs = {"drain": partial(_drain, publisher, memory, database, count, "large", fill=_fill_large)}
    section.table(f"{count} payloads of 850 KB", "MB/s", bench.alternate(runs, rounds=1), scale=0.85)
    memory.judge(section, "large: 850 KB payloads")


@contextmanager
def _old_snapshot(database):
    with closing(Database(database.vendor, database.settings)) as report:
        report.query("BEGIN ISOLATION LEVEL REPEATABLE READ")
        report.query("SELECT 1")
        yield
        held = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND age(backend_xmin) > 2"
        if not database.value(held):
            raise BenchmarkError("The old snapshot did not last through the drain.")


def snapshot(bench, section):
    """200,000 rows pass while a long report holds an old snapshot open."""
    database, count = bench.database(), bench.size(200_000, 1_000)
    publisher, dispatcher = _pair(bench, database)

    def run(hold, profile):
        database.empty()
        with hold(database):
            return _drain(publisher, dispatcher, database, count, profile, keep_rows=True)

    free, held = "no snapshot", "an old snapshot"
    runs = {free: partial(run, nullcontext, "drain"), held: partial(run, _old_snapshot, "snapshot")}
    table = section.table(f"Drain of {count:,}", "messages/s", bench.alternate(runs, rounds=2), baseline=free)
    section.target("snapshot: the rate under an old snapshot", table.ratio(held, free), "at least", 0.8)

    publisher = bench.outbox(database, ROUTES=routed(KEY="customer"))
    for keys in (100, count):

        def run_keyed(hold, keys=keys):
            database.empty()
            with hold(database):
                publisher.call("fill", range(count), keys)
                return checked_drain(dispatcher, database, range(count), profile=None)

        runs = {free: partial(run_keyed, nullcontext), held: partial(run_keyed, _old_snapshot)}
        table = section.table(f"With {keys:,} keys", "messages/s", bench.alternate(runs, rounds=1), baseline=free)
        section.target(f"snapshot: the rate with {keys:,} keys", table.ratio(held, free), "at least", 0.8)
