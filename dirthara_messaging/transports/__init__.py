"""Envelopes out and in. Nothing here touches the ORM."""

from ..envelope import Envelope
from ..exceptions import MessageRefused, PermanentFailure, RetryLater, TransportUnavailable
from .base import Transport
from .reader import Reader
from .wire import CloudEvent, Received, from_cloudevent, to_cloudevent, trace_headers

__all__ = [
    "CloudEvent",
    "Envelope",
    "MessageRefused",
    "PermanentFailure",
    "Reader",
    "Received",
    "RetryLater",
    "Transport",
    "TransportUnavailable",
    "from_cloudevent",
    "to_cloudevent",
    "trace_headers",
]
