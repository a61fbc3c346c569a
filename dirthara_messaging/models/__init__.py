from .destination import OutboxDestination
from .idempotency import IdempotencyRecord
from .message import OutboxMessage, OutboxMessageQuerySet

__all__ = ["IdempotencyRecord", "OutboxDestination", "OutboxMessage", "OutboxMessageQuerySet"]
