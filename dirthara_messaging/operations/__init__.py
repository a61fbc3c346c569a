"""What an operator does to rows. The commands and the admin share all of it."""

from .actions import discard, recover, replay, retry, send_now
from .selection import Filters, parse_id, parse_time, with_correlation_id, with_key

__all__ = [
    "Filters",
    "discard",
    "parse_id",
    "parse_time",
    "recover",
    "replay",
    "retry",
    "send_now",
    "with_correlation_id",
    "with_key",
]
