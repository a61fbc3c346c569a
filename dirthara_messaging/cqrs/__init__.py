"""Commands, queries, aggregates and events. Follow a command through commands, idempotency/ and unit_of_work."""

from ..events import event_bus
from ..registry import projection_handler
from ..registry.handlers import command_handler, query_handler
from .aggregates import AggregateRoot, save_events
from .commands import command_bus
from .idempotency import IdempotencyKey
from .queries import query_bus
from .typed import Command, Query

__all__ = [
    "AggregateRoot",
    "Command",
    "IdempotencyKey",
    "Query",
    "command_bus",
    "command_handler",
    "event_bus",
    "projection_handler",
    "query_bus",
    "query_handler",
    "save_events",
]
