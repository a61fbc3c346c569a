from .action import ActionRecord
from .destination import OutboxDestination
from .idempotency import IdempotencyRecord
from .message import OutboxMessage, OutboxMessageQuerySet

__all__ = ["ActionRecord", "IdempotencyRecord", "OutboxDestination", "OutboxMessage", "OutboxMessageQuerySet"]
