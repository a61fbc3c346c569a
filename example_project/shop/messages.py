"""What the shop's parts say to each other: plain dataclasses."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated
from uuid import UUID

from dirthara_messaging.cqrs import IdempotencyKey


@dataclass(frozen=True)
class PlaceOrder:
    """A command. Each form has its own request id, so submitting it twice places one order."""

    request_id: Annotated[UUID, IdempotencyKey]
    email: str
    product: str
    quantity: int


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
class RecentOrders:
    """A query, answered from the projection."""

    limit: int = 10
