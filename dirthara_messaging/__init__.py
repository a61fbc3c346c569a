"""A transactional outbox for Django."""

from typing import TYPE_CHECKING

from .contracts import MessagePublisher, MessageRouter
from .exceptions import Snooze
from .lazy import lazy_exports
from .routing import RoutingMessagePublisher

__all__ = [
    "MessagePublisher",
    "MessageRouter",
    "RoutingMessagePublisher",
    "Snooze",
    "get_publisher",
    "message_handler",
    "publish",
]

if TYPE_CHECKING:
    from .publishing import get_publisher, publish
    from .registry import message_handler
else:
    __getattr__ = lazy_exports(
        globals(), get_publisher=".publishing", publish=".publishing", message_handler=".registry"
    )
