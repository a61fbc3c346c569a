"""Find and wake stranded rows: held rows that have no row left to wait for.

Whoever removes a lane's head wakes the next row. A direct DELETE or UPDATE does not, and nor does a dispatcher that
dies between a handler's commit and the settling.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime

from ..schema import LANE_INDEX, Phase
from .due import Position, having_rows
from .ordering import LANE, held_rows, read_heads, select_heads, wake, wake_heads
from .stats import SAMPLE_ROWS, reading
from .store import Store
from .together import Query, rows_of_each, value_of_each

PAGE_ROWS = 1_000
OLD_PAGES_PER_CHECK = 10
_LANES_PER_READ = 500

Borrow = Callable[[], AbstractContextManager[Store]]


class StrandedRows:
    """For a dispatcher. Keep the object between checks, as it remembers which lanes have held rows."""

    def __init__(self, destinations: Iterable[str], borrow: Borrow) -> None:
        self._destinations, self._borrow = list(destinations), borrow
        self._held: dict[str, _HeldLanes] = {}

    def wake(self) -> set[str]:
        """Return the destinations at which rows were woken. Nothing is locked unless there are such rows."""
        with self._borrow() as store:
            found = having_rows(store, [held_rows(store, name) for name in self._destinations])
        names = [name for name, has_rows in zip(self._destinations, found, strict=True) if has_rows]
        self._held = {name: self._held.get(name) or _HeldLanes(name, self._borrow) for name in names}
        return {name for name, held in self._held.items() if held.check()}


class _HeldLanes:
    """One destination's lanes that have held rows. No index lists them, so they are learnt from the rows."""

    def __init__(self, destination: str, borrow: Borrow) -> None:
        self._destination, self._borrow = destination, borrow
        self._lanes: set[int] = set()
        self._new_rows_after: Position | None = None
        self._old_rows_after: Position | None = None
        self._woken = 0

    def check(self) -> int:
        """Learn more lanes, and wake every known lane's head that is held. Return how many rows were woken."""
        self._woken = 0
        # A row can be held later than newer rows were. So each check reads a few pages of the old rows again, in turn.
        for _ in range(OLD_PAGES_PER_CHECK if self._new_rows_after else 0):
            self._old_rows_after, has_more = self._read_page(self._old_rows_after)
            if not has_more:
                self._old_rows_after = None
                break
        has_more = True
        while has_more:
            self._new_rows_after, has_more = self._read_page(self._new_rows_after)
        lanes = list(self._lanes)
        for start in range(0, len(lanes), _LANES_PER_READ):
            self._check_heads(set(lanes[start : start + _LANES_PER_READ]))
        return self._woken

    def _read_page(self, after: Position | None) -> tuple[Position | None, bool]:
        """Note the rows' lanes, and wake the rows that have none. Return the new position, and whether to read on."""
        with self._borrow() as store:
            source, params = held_rows(store, self._destination)
            condition, position = store.dialect.after(*after) if after else ("TRUE", [])
            with reading(store):
                rows = store.rows(
                    f"SELECT id, {LANE}, {store.dialect.time_text('due_at')} {source} AND {condition}"
                    f" ORDER BY due_at, id LIMIT {PAGE_ROWS}",
                    [*params, *position],
                )
            self._lanes.update(lane for _, lane, _ in rows if lane is not None)
            if without_lane := [row_id for row_id, lane, _ in rows if lane is None]:
                with store.transaction():
                    self._woken += wake(store, without_lane)
        return (datetime.fromisoformat(rows[-1][2]), rows[-1][0]) if rows else after, len(rows) == PAGE_ROWS

    def _check_heads(self, lanes: set[int]) -> None:
        with self._borrow() as store:
            with reading(store):
                phases = {lane: phase for _, lane, phase in read_heads(store, self._destination, lanes, {})}
            # A lane with no head is empty, and can be forgotten.
            self._lanes -= lanes.difference(phases)
            if stranded := [lane for lane, phase in phases.items() if phase == Phase.HELD]:
                with store.transaction():
                    store.lock_destination(self._destination)
                    self._woken += wake_heads(store, self._destination, stranded, {})


def having_stranded_rows(store: Store, destinations: Sequence[str]) -> set[str]:
    """For readiness: the destinations that have a stranded row among their oldest held rows. It changes nothing."""
    found: set[str] = set()
    queries: list[tuple[str, Query]] = []
    oldest = rows_of_each(store, [_oldest_held_lanes(store, name) for name in destinations])
    for name, rows in zip(destinations, oldest, strict=True):
        if (None,) in rows:
            found.add(name)
        elif rows:
            queries += [(name, query) for query in select_heads(store, name, [lane for (lane,) in rows], {})]
    held_heads = {
        row_id: (name, lane)
        for (name, _), heads in zip(queries, rows_of_each(store, [query for _, query in queries]), strict=True)
        for row_id, lane, phase in heads
        if phase == Phase.HELD
    }
    # A head is also held from the commit of the handler before it until that batch is settled. That is no fault.
    leased = value_of_each(store, [_last_delivered_is_leased(store, *head) for head in held_heads.values()])
    if ids := [row_id for row_id, is_leased in zip(held_heads, leased, strict=True) if not is_leased]:
        # The batch may have been settled between those two reads, so read the heads again.
        rows = store.rows(f"SELECT id, phase FROM {store.dialect.table()} WHERE {store.dialect.among(ids)}")
        found.update(held_heads[row_id][0] for row_id, phase in rows if phase == Phase.HELD)
    return found


def _oldest_held_lanes(store: Store, destination: str) -> Query:
    source, params = held_rows(store, destination)
    oldest = f"SELECT {LANE} AS lane {source} ORDER BY due_at LIMIT {SAMPLE_ROWS}"
    return f"SELECT DISTINCT lane FROM ({oldest}) oldest LIMIT {_LANES_PER_READ}", params


def _last_delivered_is_leased(store: Store, destination: str, lane: int) -> Query:
    dialect = store.dialect
    in_lane, order = dialect.equal_by_id("lane")
    return (
        f"SELECT lease_until > {dialect.now} FROM {dialect.table(LANE_INDEX)} WHERE {in_lane} AND destination = %s"
        f" AND in_order = FALSE ORDER BY {' DESC, '.join(order)} DESC LIMIT 1",
        [lane, destination],
    )
