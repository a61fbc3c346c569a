"""A keyed command that tests register, in their own process or in one that they start."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated

from dirthara_messaging.cqrs import IdempotencyKey
from tests.testapp.scripts import follow

from .models import Order


@dataclass(frozen=True)
class Placed:
    order_id: int = 0


@dataclass(frozen=True)
class Shipped:
    order_id: int = 0


@dataclass(frozen=True)
class PlaceOrder:
    request_id: Annotated[str | None, IdempotencyKey]
    sku: str = "tea"


# What the handler does after its writes, in this process.
script = SimpleNamespace(steps="")


def place_order(command: PlaceOrder) -> Order:
    order = Order.objects.create(sku=command.sku)
    order.record_event(Placed(order.id))
    follow(script.steps, SimpleNamespace(attempt=1))
    return order
