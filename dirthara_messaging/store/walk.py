"""Page through rows in an index's own order, so that no database sorts, skips or scans to find them.

A run is a range of one index. Several runs are merged here. A condition that the index does not serve is
only evaluated on the rows that a walk passes, and the caller decides how many those are.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ..schema import CORRELATION_INDEX, LANE_INDEX
from .stats import Stretch
from .store import Store

_FIRST_READ, _LONGEST_READ = 64, 2_500

Condition = tuple[str, Sequence[object]]


class Position(NamedTuple):
    # None in a run that is ordered by id alone.
    due_at: datetime | None
    id: int


class Step(NamedTuple):
    position: Position
    wanted: bool


class Run(NamedTuple):
    source: str
    params: Sequence[object] = ()
    order: tuple[str, ...] = ("id",)
    wanted: Condition = ("TRUE", ())

    @classmethod
    def of_table(cls, store: Store, ids: Collection[int] | None = None) -> "Run":
        return cls(f"FROM {store.dialect.table()} WHERE {'TRUE' if ids is None else store.dialect.among(ids)}")

    @classmethod
    def of_stretch(cls, store: Store, stretch: Stretch) -> "Run":
        return cls(*stretch.rows(store), order=("due_at", "id"))

    @classmethod
    def of_lane(cls, store: Store, lane: int, destination: str, *, in_order: bool = True) -> "Run":
        run = cls._of_value(store, LANE_INDEX, "lane", lane)
        source = f"{run.source} AND destination = %s AND in_order = {'TRUE' if in_order else 'FALSE'}"
        return run._replace(source=source, params=[lane, destination])

    @classmethod
    def of_correlation(cls, store: Store, correlation_id: str) -> "Run":
        return cls._of_value(store, CORRELATION_INDEX, "correlation_id", correlation_id)

    @classmethod
    def _of_value(cls, store: Store, index: str, column: str, value: object) -> "Run":
        condition, order = store.dialect.equal_by_id(column)
        return cls(f"FROM {store.dialect.table(index)} WHERE {condition}", [value], order)

    def select(
        self, store: Store, columns: str, start: Position | None, backwards: bool, limit: int
    ) -> tuple[str, list[object]]:
        """SQL for `wanted` and the columns of the rows past `start`."""
        source, params = self.source, [*self.wanted[1], *self.params]
        past = "<" if backwards else ">"
        if start and start.due_at:
            source += f" AND due_at {past}= %s AND (due_at {past} %s OR id {past} {start.id:d})"
            params += [store.dialect.time_value(start.due_at)] * 2
        elif start:
            source += f" AND id {past} {start.id:d}"
        order = ", ".join(f"{column} DESC" if backwards else column for column in self.order)
        return f"SELECT ({self.wanted[0]}) IS TRUE AS wanted, {columns} {source} ORDER BY {order} LIMIT {limit}", params


def walk(
    store: Store,
    runs: Sequence[Run],
    start: Position | None = None,
    *,
    backwards: bool = False,
) -> Iterator[Step]:
    """The rows of runs that share an order. They are read a little ahead of the caller, and no further."""
    steps = (_steps(store, run, start, backwards) for run in runs)
    return heapq.merge(*steps, key=lambda step: step.position, reverse=backwards)


def _steps(store: Store, run: Run, start: Position | None, backwards: bool) -> Iterator[Step]:
    due_at = store.dialect.time_text("due_at") if "due_at" in run.order else "NULL"
    selected, limit = f"{due_at} AS moment, id", _FIRST_READ
    while True:
        rows = store.rows(*run.select(store, selected, start, backwards, limit))
        for wanted, moment, row_id in rows:
            start = Position(moment and datetime.fromisoformat(moment), row_id)
            yield Step(start, wanted)
        if len(rows) < limit:
            return
        limit = min(limit * 4, _LONGEST_READ)


def count(
    store: Store, runs: Sequence[Run], limit: int, start: Position | None = None, *, backwards: bool = False
) -> tuple[int, bool]:
    """The wanted rows among at most `limit`, and whether the runs go on beyond those."""
    found, room = 0, limit + 1
    for run in runs:
        sql, params = run.select(store, "id", start, backwards, room)
        ((passed, wanted),) = store.rows(
            f"SELECT COUNT(*), COUNT(CASE WHEN wanted THEN 1 END) FROM ({sql}) run", params
        )
        found, room = found + wanted, room - passed
        if not room:
            break
    return min(found, limit), not room


def tally(
    store: Store, run: Run, columns: Sequence[str], limit: int, *, backwards: bool
) -> tuple[Counter[tuple[Any, ...]], bool]:
    """How often each set of values occurs in the wanted rows among the first `limit`, and whether the run goes on."""
    rows = store.rows(*run.select(store, ", ".join(columns), None, backwards, limit + 1))
    return Counter(row[1:] for row in rows[:limit] if row[0]), len(rows) > limit
