"""Page through and count rows in an index's own order, so that the work does not grow with the table.

With `filter(...).order_by(...)[:50]` a database sorts every match when the rows lie in several ranges of an index,
as those of several destinations do. It reads the whole table when a filter that has no index matches few rows.
Here each range is read in its own order, and Python merges them. The filter is a selected column and not part of
the WHERE clause, so LIMIT bounds the rows that are read, and not only the rows that are found.
"""

import heapq
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, Self

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db.models import QuerySet

from .. import compat
from ..schema import CORRELATION_INDEX, LANE_INDEX
from .stats import ANY_ROW, DueRange
from .store import Store
from .together import Query

_FIRST_READ, _LONGEST_READ = 64, 2_500


def condition_of(rows: QuerySet[Any]) -> Query:
    """The queryset's WHERE clause."""
    try:
        return compat.where_clause(rows)
    except EmptyResultSet:
        return "FALSE", ()
    except FullResultSet:
        return ANY_ROW


class Position(NamedTuple):
    # None in a range that is ordered by id alone.
    due_at: datetime | None
    id: int


class Page(NamedTuple):
    ids: list[int]
    # Where the next page starts, if there are rows left to look at.
    next_start: Position | None


class IndexRange(NamedTuple):
    """Neighbouring entries of one index, and which of their rows are wanted."""

    source: str
    params: Sequence[object] = ()
    order: tuple[str, ...] = ("id",)
    wanted: Query = ANY_ROW

    @classmethod
    def of_table(cls, store: Store, ids: Collection[int] | None = None) -> Self:
        return cls(f"FROM {store.dialect.table()} WHERE {'TRUE' if ids is None else store.dialect.among(ids)}")

    @classmethod
    def of_times(cls, store: Store, times: DueRange) -> Self:
        return cls(*times.rows(store), order=("due_at", "id"))

    @classmethod
    def of_lane(cls, store: Store, lane: int, destination: str, *, in_order: bool = True) -> Self:
        found = cls._of_value(store, LANE_INDEX, "lane", lane)
        source = f"{found.source} AND destination = %s AND in_order = {'TRUE' if in_order else 'FALSE'}"
        return found._replace(source=source, params=[lane, destination])

    @classmethod
    def of_lanes(cls, store: Store, first: int, last: int, condition: Query) -> Self:
        """The index has no order by id across lanes, so the database reads them all and sorts the rows that fit."""
        source = f"FROM {store.dialect.table(LANE_INDEX)} WHERE lane BETWEEN {first:d} AND {last:d}"
        # With a plain `id`, PostgreSQL would walk the whole table to save the sort.
        return cls(f"{source} AND {store.dialect.unindexed(condition[0])}", condition[1], ("id + 0",))

    @classmethod
    def of_correlation(cls, store: Store, correlation_id: str) -> Self:
        return cls._of_value(store, CORRELATION_INDEX, "correlation_id", correlation_id)

    @classmethod
    def _of_value(cls, store: Store, index: str, column: str, value: object) -> Self:
        condition, order = store.dialect.equal_by_id(column)
        return cls(f"FROM {store.dialect.table(index)} WHERE {condition}", [value], order)

    def between_ids(self, after: int | None, before: int | None) -> Self:
        limits = (f" AND id {sign} {row_id:d}" for sign, row_id in ((">", after), ("<", before)) if row_id is not None)
        return self._replace(source=self.source + "".join(limits))

    def select(self, store: Store, columns: str, start: Position | None, backwards: bool, limit: int) -> Query:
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


def page(
    store: Store,
    ranges: Sequence[IndexRange],
    size: int,
    search_limit: int,
    start: Position | None = None,
    *,
    backwards: bool = False,
) -> Page:
    """Up to `size` wanted rows among the next `search_limit`. The ranges must share an order."""
    entries = heapq.merge(*(_entries(store, each, start, backwards) for each in ranges), reverse=backwards)
    found: list[Position] = []
    position = None
    for position, is_wanted in islice(entries, search_limit):
        if is_wanted:
            if len(found) == size:
                return Page([each.id for each in found], found[-1])
            found.append(position)
    return Page([each.id for each in found], position if next(entries, None) else None)


def _entries(
    store: Store, index_range: IndexRange, start: Position | None, backwards: bool
) -> Iterator[tuple[Position, bool]]:
    """Reads a little ahead of the caller, and no further."""
    due_at = store.dialect.time_text("due_at") if "due_at" in index_range.order else "NULL"
    limit = _FIRST_READ
    while True:
        rows = store.rows(*index_range.select(store, f"{due_at} AS moment, id", start, backwards, limit))
        for is_wanted, moment, row_id in rows:
            start = Position(moment and datetime.fromisoformat(moment), row_id)
            yield start, is_wanted
        if len(rows) < limit:
            return
        limit = min(limit * 4, _LONGEST_READ)


def count(store: Store, ranges: Sequence[IndexRange], limit: int, *, backwards: bool = False) -> tuple[int, bool]:
    """The wanted rows among at most `limit`, and whether the ranges go on beyond those."""
    found, room = 0, limit + 1
    for each in ranges:
        sql, params = each.select(store, "id", None, backwards, room)
        ((seen, wanted),) = store.rows(f"SELECT COUNT(*), COUNT(CASE WHEN wanted THEN 1 END) FROM ({sql}) part", params)
        found, room = found + wanted, room - seen
        if not room:
            break
    return min(found, limit), not room
