"""Other messages than the flat one: nested, pydantic, and events with many receivers."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from uuid import uuid4

import pydantic
from django.db import transaction

from dirthara_messaging import message_handler, publish
from dirthara_messaging.events import event_bus
from dirthara_messaging.registry import projection_handler
from dirthara_messaging.schema import MESSAGE_TABLE

from ..contenders.outbox import Order, Outbox, as_event
from ..contenders.raw_sql import RawSql
from ..harness.arrivals import arrived, payload
from ..harness.bench import by_measure, check_delivery, checked_drain
from ..harness.clock import seconds_each


@dataclass(frozen=True)
class Line:
    sku: str
    price: Decimal
    ships_at: datetime
    tags: list[str]


@dataclass(frozen=True)
class Basket:
    order_id: int
    lines: list[Line]


class LineModel(pydantic.BaseModel):
    sku: str
    price: Decimal
    ships_at: datetime
    tags: list[str]


class BasketModel(pydantic.BaseModel):
    order_id: int
    lines: list[LineModel]


KINDS = {"dataclass": (Basket, Line), "pydantic": (BasketModel, LineModel)}


class Baskets(Outbox):
    def __init__(self, database):
        @message_handler
        def handle(basket: Basket | BasketModel) -> None:
            arrived.append(basket.order_id)

        super().__init__(database, ROUTES={f"{__name__}.{cls.__name__}": "local" for cls, _ in KINDS.values()})

    def time_baskets(self, kind, size, count):
        basket, line = KINDS[kind]
        now = datetime.now(UTC)
        lines = [line(sku=uuid4().hex, price=Decimal("19.90"), ships_at=now, tags=["a", "b"]) for _ in range(size)]
        messages = [basket(order_id=number, lines=lines) for number in range(count)]
        with transaction.atomic():
            return seconds_each(publish, messages, f"publish-{kind}-{size}")


def payloads(bench, section):
    """Nested dataclasses and pydantic models of 1, 20 and 1,000 lines: publish, and delivery to a local handler."""
    ours, floor = bench.database(), bench.database()
    child, raw = bench.outbox(ours, kind=Baskets), bench.child().host(RawSql, floor.settings)

    def run(kind, size, count):
        ours.empty()
        floor.empty()
        seconds = child.call("time_baskets", kind, size, count)
        stored = ours.value(f"SELECT payload FROM {MESSAGE_TABLE} LIMIT 1")
        return {
            "publish": seconds,
            "floor": raw.call("timed_insert", stored, count),
            "deliver": 1 / checked_drain(child, ours, range(count), profile=f"deliver-{kind}-{size}"),
        }

    counts = {1: bench.size(400, 5), 20: bench.size(400, 5), 1_000: bench.size(30, 2)}
    runs = {f"{kind} of {size:,}": partial(run, kind, size, counts[size]) for kind in KINDS for size in counts}
    for kind in KINDS:
        run(kind, 1, 1)
    measures = by_measure(bench.alternate(runs, rounds=2))
    table = section.table("Publish, by lines in the message", "µs", measures["publish"], scale=1e6)
    floors = section.table("A raw INSERT of the same JSON", "µs", measures["floor"], scale=1e6)
    section.table("Delivery to a local handler", "µs", measures["deliver"], scale=1e6)
    for label in runs:
        section.distances[f"publish, {label} lines"] = table.median(label) / floors.median(label)


def _add_projections(count):
    for number in range(count):

        @projection_handler(f"summary_{number}")
        def project(order: Order) -> None:
            arrived.append(order.order_id)


def _time_events(numbers, profile):
    with transaction.atomic():
        return seconds_each(lambda number: event_bus.dispatch(Order(**payload(number))), numbers, profile)


def events(bench, section):
    """An event with 1 and with 10 receivers: its dispatch, and the drain of its rows."""
    database, floor, numbers = bench.database(), bench.database(), range(bench.size(300, 10))
    raw, projected = bench.child().host(RawSql, floor.settings), bench.outbox(database, **as_event(0))
    projected.call(_add_projections, 10)

    def run(child, receivers, profile, numbers=numbers):
        database.empty()
        seconds = child.call(_time_events, numbers, f"dispatch-{profile}")
        database.level()
        rate = len(numbers) * receivers / child.call("timed_drain", f"drain-{profile}")
        check_delivery(child, numbers, times=receivers)
        return {"dispatch": seconds, "drain": rate}

    def run_floor(numbers=numbers):
        floor.empty()
        return {"dispatch": raw.call("timed_insert", "x" * 250, len(numbers), rows=10)}

    runs = {
        "1 destination": partial(run, bench.outbox(database, **as_event(1)), 1, "1"),
        "10 destinations": partial(run, bench.outbox(database, **as_event(10)), 10, "10"),
        "10 projections": partial(run, projected, 10, "projections"),
        "a raw INSERT of 10 rows": run_floor,
    }
    for warm_up in runs.values():
        warm_up(range(1))
    measures = by_measure(bench.alternate(runs))
    table = section.table("Dispatch of one event", "µs", measures["dispatch"], scale=1e6, baseline="1 destination")
    section.table(f"Drain of {len(numbers)} events", "rows/s", measures["drain"])
    section.distances["an event with 10 receivers"] = table.ratio("10 destinations", "a raw INSERT of 10 rows")
