"""The drain with keys, on each database, and shared among workers, dispatchers and destinations."""

from functools import partial

from django.db import transaction

from dirthara_messaging.conf import get_settings
from dirthara_messaging.events import event_bus

from ..contenders.outbox import OURS, Order, as_event, routed
from ..contenders.raw_sql import FLOOR, RawSql
from ..harness import arrivals
from ..harness.arrivals import BenchmarkError, payload
from ..harness.bench import check_delivery, fill_and_drain
from ..harness.clock import Stopwatch
from ..harness.databases import VENDORS


def keyed(bench, section):
    """The drain with 1, 100 and 10,000 keys, whose order is checked."""
    database, count = bench.database(), bench.size(30_000, 600)
    plain, ordered = bench.outbox(database), bench.outbox(database, ROUTES=routed(KEY="customer"))
    for child in (plain, ordered):
        fill_and_drain(child, database, 20, profile=None)
    runs = {"no key": partial(fill_and_drain, plain, database, count)}
    for label, keys in {"1 key": 1, "100 keys": 100, "10,000 keys": 10_000}.items():
        runs[label] = partial(fill_and_drain, ordered, database, count, keys=keys, profile=f"keyed-{keys}")
    table = section.table(f"Drain of {count:,}", "messages/s", bench.alternate(runs), baseline="no key")
    for label in list(runs)[1:]:
        section.target(f"keyed: {label} against none", table.ratio(label, "no key"), "at least", 0.5)


def databases(bench, section):
    """The drain on each database, against raw SQL in batches of 500."""
    count = bench.size(50_000, 600)
    for vendor in bench.options.databases:
        name, runs = VENDORS[vendor], {}
        with bench.scope():
            ours, floor = bench.database(vendor), bench.database(vendor)
            entries = {OURS: (bench.outbox(ours), ours), FLOOR: (bench.child().host(RawSql, floor.settings), floor)}
            for label, entry in entries.items():
                fill_and_drain(*entry, 20, profile=None)
                runs[label] = partial(fill_and_drain, *entry, count, profile=f"drain-{vendor}")
            table = section.table(f"Drain of {count:,} on {name}", "messages/s", bench.alternate(runs), baseline=FLOOR)
        section.distances[f"drain on {name}"] = table.ratio(FLOOR, OURS)
        if vendor != "postgresql":
            section.target(f"databases: {name} against raw SQL", table.ratio(OURS, FLOOR), "at least", 0.6)


def concurrency(bench, section):
    """A local handler that waits 5 ms, with CONCURRENCY 16 and 1."""
    database, runs = bench.database(), {}
    for workers in (1, 16):
        child = bench.outbox(database, handler_seconds=0.005, CONCURRENCY=workers)
        fill_and_drain(child, database, 5, profile=None)
        count = bench.size(250, 10) * workers
        runs[f"CONCURRENCY {workers}"] = partial(fill_and_drain, child, database, count, profile=f"workers-{workers}")
    one, many = runs
    table = section.table("Handlers of 5 ms", "messages/s", bench.alternate(runs), baseline=one)
    section.target("concurrency: 16 workers against 1", table.ratio(many, one), "at least", 10)


def _drain_together(children, database, count):
    database.empty()
    children[0].call("fill", range(count))
    database.level()
    with Stopwatch() as watch:
        for child in children:
            child.start("timed_drain", f"dispatchers-{len(children)}")
        for child in children:
            child.result()
    arrivals.check([number for child in children for number in child.call(arrivals.take)], range(count))
    if children[0].call("unsettled"):
        raise BenchmarkError("The dispatchers left messages unacknowledged.")
    return watch.seconds


def dispatchers(bench, section):
    """Four dispatchers against one, on 200 handlers of 100 ms."""
    database, count = bench.database(), bench.size(200, 12)
    children = bench.outboxes(4, database, handler_seconds=0.1)
    for child in children:
        child.call("drain")
    one, four = "1 dispatcher", "4 dispatchers"
    runs = {
        one: partial(_drain_together, children[:1], database, count),
        four: partial(_drain_together, children, database, count),
    }
    table = section.table(f"{count} handlers of 100 ms", "s", bench.alternate(runs, rounds=1), baseline=one)
    section.target("dispatchers: the speed of 4 against 1", table.ratio(one, four), "at least", 3)


def dispatch_events(numbers):
    with transaction.atomic():
        for number in numbers:
            event_bus.dispatch(Order(**payload(number)))


def _max_connections():
    return get_settings().max_connections


def destinations(bench, section):
    """One dispatcher with 1 and with 50 busy destinations: its rate and its connections."""
    database, rows = bench.database(), bench.size(30_000, 500)
    one, many = bench.outbox(database), bench.outbox(database, **as_event(50))
    sessions = []

    def drain_many():
        database.empty()
        many.call(dispatch_events, range(rows // 50))
        database.level()
        one.call("disconnect")
        many.call("disconnect")
        many.start("timed_drain", "destinations-50")
        seen = [0]
        while not many.is_done(wait=0.05):
            seen.append(database.sessions())
        seconds = many.result()
        check_delivery(many, range(rows // 50), times=50)
        sessions.append(max(seen))
        return rows / seconds

    for child in (one, many):
        child.call("drain")
    runs = {"1 destination": partial(fill_and_drain, one, database, rows), "50 destinations": drain_many}
    section.table(f"Drain of {rows:,} rows", "rows/s", bench.alternate(runs, rounds=2), baseline="1 destination")
    limit = many.call(_max_connections)
    section.target("destinations: most connections with 50 busy", max(sessions), "at most", limit, unit="")
