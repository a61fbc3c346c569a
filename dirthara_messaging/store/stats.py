"""Look at the table without changing it. Each read follows an index and stops at a limit."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import NamedTuple

from ..schema import DUE_INDEX, LANE_INDEX, Phase
from ..text import printable
from .due import Scope, first_times
from .states import State
from .store import Store
from .together import Query, rows_of_each, value_of_each

ANY_ROW: Query = ("TRUE", ())
# How many of the oldest rows are searched for stranded rows, and for examples of unknown names.
SAMPLE_ROWS = 2_000
_SKIP_ROWS = 1_000


def reading(store: Store) -> AbstractContextManager[None]:
    """Keeps PostgreSQL on the indexes. On SQLite a transaction of ours would take the write lock."""
    return nullcontext() if store.dialect.has_one_writer else store.transaction()


def destinations_in(store: Store, phase: Phase, likely: Collection[str] = ()) -> list[str]:
    """Naming the `likely` ones saves a statement for each of them that has many rows."""
    return _skip_through(store, f"{store.dialect.table(DUE_INDEX)} WHERE phase = {phase:d}", likely)


def destinations_of(store: Store, lane: int) -> list[str]:
    return _skip_through(store, f"{store.dialect.table(LANE_INDEX)} WHERE lane = {lane:d}", ())


def _skip_through(store: Store, source: str, likely: Collection[str]) -> list[str]:
    """The destinations in an index. DISTINCT would read all of it, so this jumps past each long run of one name."""
    after = f"SELECT destination FROM {source} AND destination > %s ORDER BY destination"
    found: list[str] = []
    following: dict[str, str | None] = {}
    while True:
        counts = store.rows(
            f"SELECT destination, COUNT(*) FROM ({after} LIMIT {_SKIP_ROWS}) nearest"
            " GROUP BY destination ORDER BY destination",
            found[-1:] or [""],
        )
        found += [name for name, _ in counts]
        if sum(count for _, count in counts) < _SKIP_ROWS:
            return found
        if not following:
            nexts = value_of_each(store, [(f"{after} LIMIT 1", [name]) for name in likely])
            following = dict(zip(likely, nexts, strict=True))
        while found[-1] in following:
            if (name := following[found[-1]]) is None:
                return found
            found.append(name)


class DueRange(NamedTuple):
    """A range of the due index: one phase of one destination, with `due_at` after one time and until another."""

    phase: Phase
    destination: str
    after: datetime | None = None
    until: datetime | None = None

    def rows(self, store: Store) -> tuple[str, list[object]]:
        source = f"FROM {store.dialect.table(DUE_INDEX)} WHERE phase = {self.phase:d} AND destination = %s"
        params: list[object] = [self.destination]
        for operator, moment in ((">", self.after), ("<=", self.until)):
            if moment:
                source += f" AND due_at {operator} %s"
                params.append(store.dialect.time_value(moment))
        return source, params


def all_of(*conditions: Query) -> Query:
    return " AND ".join(f"({sql})" for sql, _ in conditions), [each for _, params in conditions for each in params]


def out_of_scope(scope: Scope) -> Query:
    return f"NOT (TRUE{scope.condition})", scope.params


def retrying_after(attempts: int | None, now: str) -> Query:
    """The row is retrying and has had more than so many attempts. None matches no row."""
    return "FALSE" if attempts is None else f"{State.RETRYING.sql(now)} AND attempts > {attempts:d}", ()


def count_each(store: Store, ranges: Sequence[tuple[DueRange, Sequence[Query]]], limit: int) -> list[Sequence[int]]:
    """For each range: how many rows were read, which is at most `limit`, and then how many met each condition.

    All ranges need the same number of conditions.
    """

    def query(times: DueRange, conditions: Sequence[Query]) -> Query:
        source, params = times.rows(store)
        flags = ", ".join(f"CASE WHEN {sql} THEN 1 END AS met{number}" for number, (sql, _) in enumerate(conditions))
        counts = ", ".join(f"COUNT(met{number}) AS met{number}" for number in range(len(conditions)))
        return (
            f"SELECT COUNT(*) AS seen, {counts} FROM (SELECT {flags} {source} ORDER BY due_at LIMIT {limit}) oldest",
            [*all_of(*conditions)[1], *params],
        )

    return [row for (row,) in rows_of_each(store, [query(*each) for each in ranges])]


def time_of_nth_latest(store: Store, times: DueRange, nth: int) -> datetime | None:
    source, params = times.rows(store)
    found = store.column(
        f"SELECT {store.dialect.time_text('due_at')}"
        f" FROM (SELECT due_at {source} ORDER BY due_at DESC LIMIT 1 OFFSET {nth - 1}) nth",
        params,
    )
    return datetime.fromisoformat(found[0]) if found else None


def rows_by_lane(store: Store, times: DueRange, wanted: Query, limit: int) -> dict[int, int]:
    """Lane -> its wanted rows among the range's oldest `limit`."""
    source, params = times.rows(store)
    oldest = f"SELECT CASE WHEN {wanted[0]} THEN lane END AS lane {source} ORDER BY due_at LIMIT {limit}"
    sql = f"SELECT lane, COUNT(*) FROM ({oldest}) oldest WHERE lane IS NOT NULL GROUP BY lane"
    return dict(store.rows(sql, [*wanted[1], *params]))


def oldest_due(store: Store, destinations: Sequence[str], wanted: Query) -> dict[str, datetime | None]:
    """Since when a wanted row has been waiting that no live claim covers."""
    sources = [Scope(name).due_rows(store) for name in destinations]
    times = first_times(store, [(f"{sql} AND ({wanted[0]})", [*params, *wanted[1]]) for sql, params in sources])
    return dict(zip(destinations, times, strict=True))


def names_out_of_scope(store: Store, scope: Scope) -> list[str]:
    return names_out_of_scopes(store, [scope])[scope.destination]


def names_out_of_scopes(store: Store, scopes: Sequence[Scope]) -> dict[str, list[str]]:
    """By destination, a few names and versions that this process does not know, from among the oldest rows."""

    def query(scope: Scope) -> Query:
        source, params = DueRange(Phase.READY, scope.destination).rows(store)
        oldest = f"SELECT name, version {source} ORDER BY due_at LIMIT {SAMPLE_ROWS}"
        return (
            f"SELECT DISTINCT name, version FROM ({oldest}) oldest WHERE NOT (TRUE{scope.condition}) LIMIT 5",
            [*params, *scope.params],
        )

    found = rows_of_each(store, [query(scope) for scope in scopes])
    return {
        scope.destination: [f"{printable(name)} (version {version})" for name, version in sorted(rows)]
        for scope, rows in zip(scopes, found, strict=True)
    }
