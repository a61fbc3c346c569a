"""Where the read of each lane may begin, so that it need not step over the lane's delivered rows.

On PostgreSQL an old snapshot keeps their index entries alive. A floor is an id below which the lane has no
unfinished row, and can get none: every transaction that could have written one has ended.
"""

import time
from collections.abc import Iterable, Sequence

from .choice import Candidate
from .dialects import Writers
from .lanes import LaneRow
from .store import Store

# The server is asked for its open writers only after this many keyed rows that are not known to be safe,
# or at low traffic after this time.
ROWS_PER_PROOF = 2_000
SECONDS_PER_PROOF = 5.0
MAX_LANES = 20_000


class Floors:
    def __init__(self) -> None:
        self._era: object = None
        self._forget()

    def _forget(self) -> None:
        self._by_lane: dict[int, int] = {}
        # No row up to this id is still to be committed.
        self._complete = 0
        self._awaited: Writers | None = None
        self._unproven_rows = 0
        self._proven_at = float("-inf")

    def prove(self, store: Store) -> None:
        """Before a claim, so that its reads see all that the writers who have ended wrote."""
        now = time.monotonic()
        if self._unproven_rows < (1 if now - self._proven_at > SECONDS_PER_PROOF else ROWS_PER_PROOF):
            return
        self._unproven_rows, self._proven_at = 0, now
        if (writers := store.dialect.open_writers(store.connection)) is None:
            return
        for earlier in (self._awaited or writers, writers):
            if earlier.transactions.isdisjoint(writers.transactions):
                self._complete, self._awaited = earlier.last_id, None
        self._awaited = self._awaited or writers

    def enter(self, era: object) -> None:
        """`era` changes with a replay, a failover or an emptied table, each of which can bring back old ids."""
        if era != self._era:
            self._era = era
            self._forget()

    def under(self, candidates: Iterable[Candidate]) -> dict[int, int]:
        """The floors of the candidates' lanes."""
        floors, known = {}, self._by_lane
        for row in candidates if known else ():
            if (lane := row[1]) in known:
                floors[lane] = known[lane]
                if row[0] < floors[lane]:
                    # Only a change by hand puts a row there.
                    self._forget()
                    return {}
        return floors

    def lift(self, fronts: Sequence[LaneRow], unsettled: Sequence[int]) -> None:
        """`fronts` left out the `unsettled` ids, which are sorted."""
        if fronts and fronts[-1][0] > self._complete:
            self._unproven_rows += len(fronts)
        if not self._complete:
            return
        if len(self._by_lane) > MAX_LANES:
            self._by_lane = {}
        floors, ceiling = self._by_lane, min([self._complete + 1, *unsettled[:1]])
        for lane, head in {row[1]: row[0] for row in reversed(fronts)}.items():
            if (floor := head if head < ceiling else ceiling) > floors.get(lane, 0):
                floors[lane] = floor
