"""Find and wake held rows that have no row left to wait for.

Whoever removes a lane's head wakes the next row. A direct DELETE or UPDATE does not, and nor does a dispatcher that
dies between a handler's commit and the settling.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple

from ..schema import Phase
from . import lanes
from .due import Position, having_rows
from .stats import FRONT_ROWS, Stretch, reading
from .store import Store
from .together import Query, rows_of_each
from .walk import Run

PAGE_ROWS = 1_000
PAGES_PER_LOOK = 10
_LANES_PER_READ = 500

Borrow = Callable[[], AbstractContextManager[Store]]


class _Head(NamedTuple):
    destination: str
    id: int
    lane: int


def having_stranded_rows(store: Store, destinations: Sequence[str]) -> set[str]:
    """Those of the destinations that have such a row among their oldest held ones. It changes nothing."""

    def oldest_lanes(name: str) -> Query:
        source, params = Stretch(Phase.HELD, name).rows(store)
        oldest = f"SELECT {lanes.LANE} AS lane {source} ORDER BY due_at LIMIT {FRONT_ROWS}"
        return f"SELECT DISTINCT lane FROM ({oldest}) oldest LIMIT {_LANES_PER_READ}", params

    found, queries = set(), []
    for name, rows in zip(destinations, rows_of_each(store, list(map(oldest_lanes, destinations))), strict=True):
        if (None,) in rows:
            found.add(name)
        elif rows:
            queries += [(name, query) for query in lanes.select_heads(store, name, [lane for (lane,) in rows], {})]
    held_heads = [
        _Head(name, row_id, lane)
        for (name, _), heads in zip(queries, rows_of_each(store, [query for _, query in queries]), strict=True)
        for row_id, lane, phase in heads
        if phase == Phase.HELD
    ]
    return found | {head.destination for head in _forsaken(store, held_heads)}


def _forsaken(store: Store, heads: Sequence[_Head]) -> list[_Head]:
    """A head is also held from the commit of the handler before it until that batch is settled. Leave those out."""
    dialect = store.dialect
    runs = (Run.of_lane(store, head.lane, head.destination, in_order=False) for head in heads)
    last_rows = rows_of_each(
        store, [run.select(store, f"lease_until > {dialect.now} AS live", None, True, 1) for run in runs]
    )
    heads = [head for head, rows in zip(heads, last_rows, strict=True) if not any(live for _, live in rows)]
    if not heads:
        return []
    # The batch may have been settled between those two reads.
    phases = dict(store.rows(f"SELECT id, phase FROM {dialect.table()} WHERE {dialect.among([h.id for h in heads])}"))
    return [head for head in heads if phases.get(head.id) == Phase.HELD]


class StrandedRows:
    """Keep one of these between looks, as it remembers which lanes have held rows."""

    def __init__(self, destinations: Iterable[str], borrow: Borrow) -> None:
        self._held = [_HeldLanes(name, borrow) for name in destinations]
        self._borrow = borrow

    def wake(self) -> set[str]:
        """Return the destinations at which rows were woken. Nothing is locked unless there are such rows."""
        with self._borrow() as store:
            found = having_rows(store, [each.stretch.rows(store) for each in self._held])
        woken = set()
        for each, has_rows in zip(self._held, found, strict=True):
            if not has_rows:
                each.forget()
            elif each.wake():
                woken.add(each.destination)
        return woken


class _HeldLanes:
    """One destination's lanes that have held rows. Every look checks the head of each.

    No index lists those lanes, so they are learnt from the rows. A look reads the held rows that are newer than any
    it has seen, which at first is all of them. It also reads a few pages of a round through the older rows. That
    finds rows that were held out of turn, and drops the lanes that have no held rows left.
    """

    def __init__(self, destination: str, borrow: Borrow) -> None:
        self.destination = destination
        self.stretch = Stretch(Phase.HELD, destination)
        self._borrow = borrow
        self.forget()

    def forget(self) -> None:
        self._last_round: set[int] = set()
        self._this_round: set[int] = set()
        self._newest: Position | None = None
        self._round_at: Position | None = None
        self._woken = 0

    def wake(self) -> int:
        self._woken = 0
        if self._newest:
            self._go_on_with_round()
        more = True
        while more:
            self._newest, more = self._read_page(self._newest)
        known = list(self._this_round | self._last_round)
        for start in range(0, len(known), _LANES_PER_READ):
            self._wake_heads(known[start : start + _LANES_PER_READ])
        return self._woken

    def _go_on_with_round(self) -> None:
        for _ in range(PAGES_PER_LOOK):
            self._round_at, more = self._read_page(self._round_at)
            if not more:
                self._last_round, self._this_round, self._round_at = self._this_round, set(), None
                return

    def _read_page(self, after: Position | None) -> tuple[Position | None, bool]:
        """Note the rows' lanes, and wake the rows that are in none. Return the new position, and whether to read on."""
        with self._borrow() as store:
            dialect = store.dialect
            source, params = self.stretch.rows(store)
            condition, position = dialect.after(*after) if after else ("TRUE", [])
            with reading(store):
                rows = store.rows(
                    f"SELECT id, {lanes.LANE}, {dialect.time_text('due_at')} {source} AND {condition}"
                    f" ORDER BY due_at, id LIMIT {PAGE_ROWS}",
                    params + position,
                )
            self._this_round.update(lane for _, lane, _ in rows if lane is not None)
            if loose := [row_id for row_id, lane, _ in rows if lane is None]:
                with store.transaction():
                    self._woken += lanes.wake(store, loose)
        return (datetime.fromisoformat(rows[-1][2]), rows[-1][0]) if rows else after, len(rows) == PAGE_ROWS

    def _wake_heads(self, some_lanes: Collection[int]) -> None:
        with self._borrow() as store:
            with reading(store):
                stranded = lanes.held_heads(store, self.destination, some_lanes, {})
            if stranded:
                with store.transaction():
                    store.lock_destination(self.destination)
                    self._woken += lanes.wake_heads(store, self.destination, stranded.values(), {})
