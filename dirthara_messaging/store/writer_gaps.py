"""SQLite has one write lock, and no queue for it. So a busy dispatcher leaves gaps for the project's own writes."""

import time
from collections.abc import Callable
from typing import Any

from .. import compat
from .dialects import DIALECTS

# A waiting writer looks for the lock every 100 ms and gives up after 5 s. That is three gaps, with two looks in each.
GAP_SECONDS = 0.22
TURN_SECONDS = 1.5


class WriterGaps:
    """An execute wrapper that pauses between two transactions, at the end of each turn.

    Turns follow the wall clock, so that all dispatchers pause together. Otherwise each would fill the others' gaps.
    """

    def __init__(self) -> None:
        self._turn = self._locked_until = 0.0

    def __call__(self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
        if DIALECTS["sqlite"].is_in_transaction(compat.driver_of(context["connection"])):
            try:
                return execute(sql, params, many, context)
            finally:
                self._locked_until = time.time()
        now = time.time()
        if (turn := now // TURN_SECONDS) != self._turn:
            self._turn = turn
            if 0 <= now - self._locked_until < GAP_SECONDS:
                time.sleep(GAP_SECONDS)
        return execute(sql, params, many, context)
