"""Bookmarks let a search start past the index entries that it cannot use.

While an old snapshot is open, as during a backup, PostgreSQL keeps the index entries of every row delivered since. A
search from the start of an index steps over all of them, and so gets slower with each message. Rows of a name that this
process does not know have the same effect, on every database. There is a bookmark for each of three searches:

- ClaimBookmark: a busy worker's claim starts where its last claim ended.
- Scope.bookmark, set by FullSearch: polls and all other claims start at the first row that may be taken.
- LaneBookmarks: the read of a lane starts at that lane's last known head.

A row can turn up behind the first two, for example when a long transaction commits. It waits until that bookmark is
next reset. A row behind a lane's bookmark would lose its place in the order, so those move only as far as is safe.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from time import monotonic, perf_counter

from .dialects import Writers
from .due import Position, Scope, first_times
from .ordering import Candidate, Lanes
from .prune import clock
from .store import Store


class ClaimBookmark:
    """Where one worker's last claim ended. About once a second it expires, and the next claim is a rescan."""

    RESCAN_SECONDS = 1.0
    # Slow rescans are made less often, so that they take no more than this share of the time.
    RESCAN_SHARE = 0.05
    MAX_RESCAN_SECONDS = 30.0

    def __init__(self) -> None:
        self.position: Position | None = None
        self._expires_at = float("-inf")

    def clear_if_expired(self) -> None:
        if monotonic() > self._expires_at:
            self.position = None

    @contextmanager
    def searching(self) -> Iterator[Position | None]:
        """Wrap a search that starts at the given position. If it is a rescan, its duration decides the next one."""
        started = monotonic()
        yield self.position
        if not self.position:
            ended = monotonic()
            pause = min((ended - started) / self.RESCAN_SHARE, self.MAX_RESCAN_SECONDS)
            self._expires_at = ended + max(pause, self.RESCAN_SECONDS)


class FullSearch:
    """Searches from the very start of the due index now and then, and sets the scopes' bookmarks if that is slow."""

    # A full search is slow when it takes this much longer than one that steps over nothing.
    SLOW_SECONDS = 0.002
    USUAL_PAUSE_SECONDS = 5.0
    MAX_PAUSE_SECONDS = 25.0
    # The share of the time that slow searches may take, as far as the longest pause allows.
    SHARE = 0.001
    # Most transactions commit within this time of their insert, so their rows never fall behind the bookmark.
    MARGIN = timedelta(seconds=2)

    def __init__(self, scopes: Sequence[Scope]) -> None:
        self._scopes = scopes
        self._pause = 1.0

    def run(self, store: Store) -> float:
        """Set or clear each scope's bookmark, and return the seconds until the next search."""
        versions = [scope.bookmark.version for scope in self._scopes]
        now = clock(store)
        firsts, seconds = self._first_rows(store, None)
        if seconds > self.SLOW_SECONDS:
            # A distant server or a long statement is slow too, and no bookmark helps with that.
            seconds -= 1.5 * self._first_rows(store, (now, 0))[1]
        is_slow = seconds > self.SLOW_SECONDS
        for scope, first, version in zip(self._scopes, firsts, versions, strict=True):
            scope.bookmark.move(min(first or now, now - self.MARGIN) if is_slow else None, version)
        # The pause grows by steps, so that a search that was slow by chance delays no row for long.
        self._pause = min(2 * self._pause, max(seconds / self.SHARE, 2), self.MAX_PAUSE_SECONDS) if is_slow else 1.0
        return self._pause if is_slow else self.USUAL_PAUSE_SECONDS

    def _first_rows(self, store: Store, after: Position | None) -> tuple[list[datetime | None], float]:
        """The time of each scope's first row, and the seconds taken. Leased rows count, since they may be released."""
        started = perf_counter()
        firsts = first_times(store, [scope.known_rows(store, after) for scope in self._scopes])
        return firsts, perf_counter() - started


class LaneBookmarks:
    """For each lane, an id below which it has no unfinished row and can get none. Only PostgreSQL has them.

    An open transaction may still commit a row with a low id. So we note the table's last id together with the
    transactions that are writing to it. Once all of those have ended, bookmarks may move up to that id.
    """

    # The server is asked for its writers after this many keyed rows above the safe id, or at low traffic this often.
    ROWS_PER_CHECK = 2_000
    SECONDS_PER_CHECK = 5.0
    MAX_LANES = 20_000

    def __init__(self) -> None:
        self._generation: object = None
        self._clear()

    def _clear(self) -> None:
        self._by_lane: dict[int, int] = {}
        # No open transaction has a row up to this id.
        self._safe_id = 0
        self._awaited: Writers | None = None
        self._rows_since_check = 0
        self._checked_at = float("-inf")

    def check_writers(self, store: Store) -> None:
        """Raise the safe id. Call it before a claim, so that the claim sees the rows of the writers that have ended."""
        now = monotonic()
        if self._rows_since_check < (1 if now - self._checked_at > self.SECONDS_PER_CHECK else self.ROWS_PER_CHECK):
            return
        self._rows_since_check, self._checked_at = 0, now
        if (writers := store.dialect.open_writers(store.connection)) is None:
            return
        if not writers.transactions:
            self._safe_id, self._awaited = writers.last_id, None
        elif self._awaited and self._awaited.transactions.isdisjoint(writers.transactions):
            self._safe_id, self._awaited = self._awaited.last_id, None
        self._awaited = self._awaited or writers

    def clear_if_changed(self, generation: object) -> None:
        """`generation` changes with a replay, a failover or an emptied table. Each can bring back old ids."""
        if generation != self._generation:
            self._generation = generation
            self._clear()

    def starts(self, candidates: Sequence[Candidate]) -> dict[int, int]:
        """Lane -> its bookmark, for the candidates' lanes that have one."""
        starts, known = {}, self._by_lane
        for row_id, lane, _, _, _ in candidates if known else ():
            if lane in known:
                starts[lane] = known[lane]
                if row_id < starts[lane]:
                    # Only a change by hand puts a row there.
                    self._clear()
                    return {}
        return starts

    def move(self, lanes: Lanes, unsettled: Sequence[int]) -> None:
        """Move up to the heads of `lanes`. Their read left out the `unsettled` ids, which are sorted."""
        if lanes.rows and lanes.rows[-1][0] > self._safe_id:
            self._rows_since_check += len(lanes.rows)
        if not self._safe_id:
            return
        if len(self._by_lane) > self.MAX_LANES:
            self._by_lane = {}
        known, highest = self._by_lane, min([self._safe_id + 1, *unsettled[:1]])
        for lane, head in lanes.heads.items():
            if (start := head if head < highest else highest) > known.get(lane, 0):
                known[lane] = start
