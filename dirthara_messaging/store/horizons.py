"""Keep polls and claims from stepping, again and again, over index entries that they cannot use.

Those are rows of a name that this process does not know, and the dead entries that an old snapshot keeps alive.
While there are enough to slow a search, only an occasional full search passes them, and sets each scope's horizon.
A row that turns up behind a horizon, such as one that a long transaction commits, waits for the next full search.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from time import perf_counter

from .due import Position, Scope, first_times
from .prune import clock
from .store import Store

# Horizons are used while a full search takes this much longer than one that passes nothing.
SLOW_SECONDS = 0.002
USUAL_PAUSE_SECONDS = 5.0
MAX_PAUSE_SECONDS = 25.0
# The share of the time that slow searches may take, as far as the longest pause allows.
_SHARE = 0.001
# Most transactions commit within this time of their insert, and so never fall behind a horizon.
_MARGIN = timedelta(seconds=2)


class Horizons:
    def __init__(self, scopes: Sequence[Scope]) -> None:
        self._scopes = scopes
        self._pause = 1.0

    def search(self, store: Store) -> float:
        """Make a full search, set or clear the horizons, and return the seconds until the next."""
        drops = [scope.horizon.drops for scope in self._scopes]
        now = clock(store)
        firsts, seconds = self._first_rows(store, None)
        if seconds > SLOW_SECONDS:
            # A distant server or a long statement is slow too, and no horizon helps with that.
            seconds -= 1.5 * self._first_rows(store, (now, 0))[1]
        is_slow = seconds > SLOW_SECONDS
        for scope, first, drops_before in zip(self._scopes, firsts, drops, strict=True):
            scope.horizon.move(min(first or now, now - _MARGIN) if is_slow else None, drops_before)
        # The pause grows by steps, so that a search that was slow by chance delays no row for long.
        self._pause = min(2 * self._pause, max(seconds / _SHARE, 2), MAX_PAUSE_SECONDS) if is_slow else 1.0
        return self._pause if is_slow else USUAL_PAUSE_SECONDS

    def _first_rows(self, store: Store, after: Position | None) -> tuple[list[datetime | None], float]:
        """Leased rows count, since they may be released."""
        started = perf_counter()
        firsts = first_times(store, [scope.known_rows(store, after) for scope in self._scopes])
        return firsts, perf_counter() - started
