"""Which classes travel under which names, where they go, and what handles them."""

from .callables import Handler
from .catalog import Catalog, build_catalog, get_catalog
from .discovery import discover
from .handlers import message_handler, projection_handler
from .imports import resolve
from .types import MessageType

__all__ = [
    "Catalog",
    "Handler",
    "MessageType",
    "build_catalog",
    "discover",
    "get_catalog",
    "message_handler",
    "projection_handler",
    "resolve",
]
