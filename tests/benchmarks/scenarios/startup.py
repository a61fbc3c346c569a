"""What many message types cost a process before its first message."""

import sys
from dataclasses import make_dataclass
from functools import partial

from django.core.management import call_command
from django.db import connection, transaction

from dirthara_messaging import message_handler, publish

from ..contenders.base import DjangoContender
from ..contenders.outbox import Order, Outbox
from ..harness.arrivals import BenchmarkError, payload
from ..harness.bench import by_measure
from ..harness.clock import Stopwatch

FLOOR = "Python defines the dataclasses"


def handler_for(cls):
    def handle(message: cls) -> None:
        pass

    handle.__qualname__ = f"handle_{cls.__name__}"
    return handle


class Starting(DjangoContender):
    unsettled_sql = Outbox.unsettled_sql

    def __init__(self, database, types):
        with Stopwatch() as defining:
            fields = list(Order.__annotations__.items())
            classes = [make_dataclass(f"Order{number}", fields, frozen=True) for number in range(types)]
        for cls in classes:
            cls.__module__ = __name__
            setattr(sys.modules[__name__], cls.__name__, cls)
        with Stopwatch(f"setup-{types}") as setup:
            for cls in classes:
                message_handler(handler_for(cls))
            routes = {f"{__name__}.{cls.__name__}": "local" for cls in classes}
            self.set_up(database, Outbox.apps, migrate=False, DIRTHARA_MESSAGING={"ROUTES": routes})
        connection.ensure_connection()
        with Stopwatch(f"first-publish-{types}") as first, transaction.atomic():
            publish(classes[-1](**payload(0)))
        with Stopwatch(f"check-{types}") as check:
            call_command("check")
        with Stopwatch(f"first-delivery-{types}") as delivery:
            call_command("outbox_dispatch", "--once", verbosity=0)
        if self.unsettled():
            raise BenchmarkError("The first message was not delivered.")
        self._watches = {
            FLOOR: defining,
            "decorators and django.setup()": setup,
            "the first publish": first,
            "the system checks": check,
            "outbox_dispatch --once": delivery,
        }

    def seconds(self):
        return {step: watch.seconds for step, watch in self._watches.items()}


def startup(bench, section):
    """A new process with 10 and with 1,000 message types, each with a route and a handler."""
    database = bench.database()
    bench.outbox(database)

    def start(types):
        with bench.scope():
            return bench.outbox(database, kind=Starting, types=types).call("seconds")

    few, many = 10, bench.size(1_000, 50)
    steps = by_measure(bench.alternate({types: partial(start, types) for types in (few, many)}))
    small, large = (
        section.table(f"Start-up with {types:,} types", "ms", {step: steps[step][types] for step in steps}, scale=1e3)
        for types in (few, many)
    )
    # The difference leaves out what Django costs whatever the number of types.
    added = {step: large.median(step) - small.median(step) for step in steps}
    section.distances[f"start-up with {many:,} types"] = sum(added.values()) / added[FLOOR]
