"""Envelopes out and in. Nothing here touches the ORM."""

from ..envelope import Envelope
from ..exceptions import PermanentFailure, RetryLater, TransportUnavailable
from .base import Transport

__all__ = ["Envelope", "PermanentFailure", "RetryLater", "Transport", "TransportUnavailable"]
