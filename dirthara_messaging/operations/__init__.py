"""What operators see and do. The admin and the commands only present it. The actions below are public."""

from .actions import discard, recover, replay, retry, send_now
from .erasing import erase

__all__ = ["discard", "erase", "recover", "replay", "retry", "send_now"]
