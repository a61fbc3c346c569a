"""This package: default settings, the public API and the real outbox_dispatch."""

import time
from dataclasses import dataclass

from django.core.management import call_command
from django.db import connections, transaction

from dirthara_messaging import message_handler, outbox, publish
from dirthara_messaging.schema import MESSAGE_TABLE, Phase
from dirthara_messaging.transports import Transport

from ..harness.arrivals import arrived, payload, receive_json
from ..harness.clock import Stopwatch
from .base import DjangoContender

OURS = "dirthara-messaging"


@dataclass(frozen=True)
class Order:
    order_id: int
    customer: str
    note: str
    cents: int


class NoOpTransport(Transport):
    """One call for each message, as the peers' receivers get."""

    def send(self, envelope):
        receive_json(envelope.payload)


ORDER = f"{__name__}.Order"
ORDER_NAME = "benchmark.order"
NO_OP = {"TRANSPORT": f"{__name__}.NoOpTransport"}


def routed(destination="sink", **route):
    return {ORDER: {"TO": destination, "NAME": ORDER_NAME, **route}}


def as_event(receivers):
    """Settings under which an Order is an event with that many no-op destinations."""
    names = [f"sink-{number}" for number in range(receivers)]
    return {"ROUTES": {}, "EVENTS": {ORDER: names}, "DESTINATIONS": dict.fromkeys(names, NO_OP)}


class Outbox(DjangoContender):
    """Orders go to the no-op transport, or with `handler_seconds` to a local handler that waits that long."""

    is_profiled = True
    unsettled_sql = f"SELECT count(*) FROM {MESSAGE_TABLE} WHERE phase < {Phase.DELIVERED:d}"
    apps = ["dirthara_messaging"]
    django_settings = {}

    def __init__(self, database, *, migrate=True, handler_seconds=None, **messaging):
        usual = {"ROUTES": routed(), "DESTINATIONS": {"sink": NO_OP}}
        if handler_seconds is not None:
            usual = {"ROUTES": routed("local")}

            @message_handler
            def handle(order: Order) -> None:
                if handler_seconds:
                    time.sleep(handler_seconds)
                arrived.append(order.order_id)

        self.set_up(database, self.apps, migrate=migrate, DIRTHARA_MESSAGING=usual | messaging, **self.django_settings)

    def publish(self, number):
        publish(Order(**payload(number)))

    def fill(self, numbers, keys=1):
        with transaction.atomic(savepoint=False):
            outbox.publish_many(Order(**payload(number, keys)) for number in numbers)

    def drain(self):
        call_command("outbox_dispatch", "--once", verbosity=0)

    def disconnect(self):
        connections.close_all()

    def serve(self):
        """Until SIGTERM."""
        with Stopwatch("dispatcher"):
            call_command("outbox_dispatch", verbosity=0)
