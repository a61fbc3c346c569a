"""What the shop's parts say to each other: plain dataclasses."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated
from uuid import UUID

from dirthara_messaging.cqrs import Command, IdempotencyKey, Query

from .models import Order, OrderSummary


@dataclass(frozen=True)
class PlaceOrder(Command[Order]):
    """A command. Each form has its own request id, so submitting it twice places one order."""

    request_id: Annotated[UUID, IdempotencyKey]
    email: str
    product: str
    quantity: int
    pay_later: bool = False


@dataclass(frozen=True)
class PayOrder(Command[Order]):
    """A command that needs no key, since an order is paid only while it is unpaid."""

    reference: UUID


@dataclass(frozen=True)
class OrderPlaced:
    """An event, for the warehouse and for the projection."""

    reference: UUID
    product: str
    quantity: int
    total: Decimal


@dataclass(frozen=True)
class SendReceipt:
    """A message, for one handler."""

    reference: UUID


@dataclass(frozen=True)
class RemindToPay:
    """A delayed message, which the payment cancels."""

    reference: UUID


@dataclass(frozen=True)
class BookCourier:
    """A message whose failure is compensated, by a refund."""

    reference: UUID


@dataclass(frozen=True)
class RecentOrders(Query[list[OrderSummary]]):
    """A query, answered from the projection."""

    limit: int = 10
