"""Writing many events at once, against a loop."""

import time
from dataclasses import dataclass
from functools import partial

from django.db import transaction

from dirthara_messaging.cqrs import AggregateRoot, command_bus, command_handler
from dirthara_messaging.events import event_bus

from ..contenders.outbox import Order, Outbox, as_event
from ..harness import statements
from ..harness.arrivals import payload
from ..harness.bench import checked_drain
from ..harness.clock import Stopwatch

LOOP, MANY = "a loop of dispatch", "dispatch_many"
SAVING_EACH, RETURNED = "aggregates: a loop of save_events", "aggregates: returned by a command"


class Cart(AggregateRoot):
    def __init__(self, order):
        self.id = order.order_id
        self.record_event(order)


@dataclass(frozen=True)
class CheckOut:
    carts: list


def check_out(command: CheckOut) -> list:
    return command.carts


class Events(Outbox):
    def __init__(self, database):
        super().__init__(database, **as_event(1))
        command_handler(check_out)
        statements.start_counting()

    def timed_write(self, way, count):
        """Seconds and statements."""
        orders = [Order(**payload(number)) for number in range(count)]
        carts = [Cart(order) for order in orders]
        ways = {
            LOOP: lambda: [event_bus.dispatch(order) for order in orders],
            MANY: lambda: event_bus.dispatch_many(orders),
            SAVING_EACH: lambda: [cart.save_events() for cart in carts],
            RETURNED: lambda: command_bus.dispatch(CheckOut(carts)),
        }
        with transaction.atomic(), Stopwatch(way) as watch:
            start = time.monotonic()
            ways[way]()
            end = time.monotonic()
        return watch.seconds, statements.between(start, end)


def many_events(bench, section):
    """dispatch_many, and the events of 1,000 aggregates, each against a loop."""
    database, count, sent = bench.database(), bench.size(1_000, 50), {}
    child = bench.outbox(database, kind=Events)

    def rate(way):
        database.empty()
        seconds, sent[way] = child.call("timed_write", way, count)
        checked_drain(child, database, range(count), profile=None)
        return count / seconds

    runs = {way: partial(rate, way) for way in (LOOP, MANY, SAVING_EACH, RETURNED)}
    for warm_up in runs.values():
        warm_up()
    table = section.table(f"{count:,} events, commit excluded", "events/s", bench.alternate(runs, 5), baseline=LOOP)
    table.note = "Statements: " + "; ".join(f"{way}, {number:,}" for way, number in sent.items()) + "."
    section.target("many-events: dispatch_many against a loop", table.ratio(MANY, LOOP), "at least", 5)
    section.target(f"many-events: statements for {count:,} aggregates", sent[RETURNED], "at most", 10, unit="")
