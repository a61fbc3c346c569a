"""What an operator does to rows. The commands and the admin share all of it."""

from .actions import discard, recover, replay, retry, send_now

__all__ = [
    "discard",
    "recover",
    "replay",
    "retry",
    "send_now",
]
