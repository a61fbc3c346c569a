"""Run a transaction again when it loses a deadlock, a lock timeout or a serialization conflict."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from django.db import Error

from ..compat import in_atomic_block
from .dialects import DIALECTS, Connection

_T = TypeVar("_T")

# Each pause is random, so that rivals do not meet again. Its limit doubles from the first value to the second.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.64


def rerun_on_conflict(
    connection: Connection,
    transact: Callable[[], _T],
    *,
    times: float = math.inf,
    seconds: float = math.inf,
    when: Callable[[Error], bool] | None = None,
) -> _T:
    """Call `transact`, and after each conflict call it again, at most that many `times` or for that many `seconds`.

    `when` takes the place of `can_rerun` in deciding which errors are worth another run.
    """
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return transact()
        except Error as error:
            if times < 1 or time.monotonic() > deadline or not (when(error) if when else can_rerun(connection, error)):
                raise
        time.sleep(random.uniform(0, pause))
        times, pause = times - 1, min(pause * 2, _LONGEST_PAUSE_SECONDS)


def can_rerun(connection: Connection, error: Error) -> bool:
    """Not inside the caller's own transaction: the conflict may have ended it, and only the caller can start again."""
    dialect = DIALECTS.get(connection.vendor)
    return dialect is not None and dialect.is_conflict(error) and not in_atomic_block(connection)
