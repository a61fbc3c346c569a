"""What goes wrong inside a dispatcher: errors and stalls by chance, and kills and pauses at the worst moments."""

import ctypes
import random
import signal
import time
from enum import Enum, IntEnum
from multiprocessing import RawValue

from django.conf import settings

from dirthara_messaging.transports import PermanentFailure, RetryLater

from . import journal
from .configuration import LEASE_SECONDS


class Moment(IntEnum):
    HANDLER_WROTE = 1
    HANDLER_COMMITTED = 2
    BEFORE_SEND = 3
    AFTER_SEND = 4


class Feat(Enum):
    """What a run must have seen before it may end, besides the handlers' habits and the operator's acts."""

    SNOOZE = "handlers that snoozed"
    POISONED_LIST = "lists with a poison message among others"
    POISON_CHARGED = "attempts spent by poison messages"
    COMPENSATED = "retries of compensated rows"
    REPLACED = "replacements published"
    CANCELLED_BY_ID = "cancels by id that were in time"
    CANCELLED_BY_KEY = "cancels by replace_key that were in time"
    TOO_LATE = "cancels that were too late"


def note(feat):
    journal.append(settings.CHAOS_FOLDER / "mischief", feat.value)


def cure_of(number):
    """A poison message does no harm once this file exists."""
    return settings.CHAOS_FOLDER / f"cured-{number}"


class Trap(ctypes.Structure):
    """In memory shared with the conductor, who sets it: let this moment pass so often, then signal yourself."""

    _fields_ = [("moment", ctypes.c_int), ("passes", ctypes.c_int), ("signal", ctypes.c_int)]


# Each dispatcher replaces this with its own.
trap = RawValue(Trap)


def reach(moment):
    if trap.moment == moment and trap.passes > 0:
        trap.passes -= 1
    elif trap.moment == moment:
        trap.moment = 0
        # To this very thread, which would otherwise run on for a moment.
        signal.raise_signal(trap.signal)


def roll():
    """Every other second is lucky, so that large batches also get through whole."""
    return random.random() if int(time.monotonic()) % 2 else 1


def stall_or_fail():
    luck = roll()
    if luck < 0.0003:
        time.sleep(random.uniform(0.2, 1.5) * LEASE_SECONDS)
    elif luck < 0.0008:
        raise PermanentFailure("chaos")
    elif luck < 0.005:
        raise RetryLater(0.1)
    elif luck < 0.04:
        raise RuntimeError("chaos")
