from .destination import OutboxDestination
from .idempotency import IdempotencyRecord
from .message import OutboxMessage, OutboxMessageQuerySet, State

__all__ = ["IdempotencyRecord", "OutboxDestination", "OutboxMessage", "OutboxMessageQuerySet", "State"]
