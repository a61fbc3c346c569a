"""Look at the table without changing it. Each read follows an index and stops at a limit."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import NamedTuple

from ..schema import DUE_INDEX, LANE_INDEX, Phase
from ..text import printable
from .due import Scope, first_times
from .store import Store
from .together import Query, rows_of_each, value_of_each

# How many of the oldest due rows are searched for leases and unknown names, unless most of them are such.
FRONT_ROWS = 2_000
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
    """Read a little of an index and skip the rest of the last destination seen, where DISTINCT would read it all."""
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


class Stretch(NamedTuple):
    """Neighbours in the due index: one phase of one destination, with `due_at` after one time and until another."""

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


def count_each(store: Store, stretches: Sequence[Stretch], limit: int) -> list[int]:
    """How many rows each stretch has, up to `limit`. Only the index is read."""
    counter = "SELECT COUNT(*) FROM (SELECT 1 AS one {} ORDER BY due_at LIMIT {}) counted"
    sources = (stretch.rows(store) for stretch in stretches)
    return value_of_each(store, [(counter.format(source, limit), params) for source, params in sources])


def time_of_nth_latest(store: Store, stretch: Stretch, nth: int) -> datetime | None:
    source, params = stretch.rows(store)
    found = store.column(
        f"SELECT {store.dialect.time_text('due_at')}"
        f" FROM (SELECT due_at {source} ORDER BY due_at DESC LIMIT 1 OFFSET {nth - 1}) nth",
        params,
    )
    return datetime.fromisoformat(found[0]) if found else None


def rows_by_lane(store: Store, stretch: Stretch, limit: int) -> dict[int, int]:
    """Lane -> its rows among the stretch's oldest `limit`."""
    source, params = stretch.rows(store)
    oldest = f"SELECT lane {source} ORDER BY due_at LIMIT {limit}"
    return dict(
        store.rows(f"SELECT lane, COUNT(*) FROM ({oldest}) oldest WHERE lane IS NOT NULL GROUP BY lane", params)
    )


class Front(NamedTuple):
    """What the oldest rows that have come due are doing."""

    rows: int = 0
    leased: int = 0
    stale: int = 0
    out_of_scope: int = 0


def read_fronts(store: Store, scopes: Sequence[Scope], now: datetime, limit: int) -> dict[str, Front]:
    """By destination. No index covers leases or names. Claims take the oldest rows, so that is where leases are."""

    def query(scope: Scope) -> Query:
        source, params = Stretch(Phase.READY, scope.destination, until=now).rows(store)
        return (
            "SELECT COUNT(*) AS seen, COUNT(lease_until) AS leased,"
            " COUNT(CASE WHEN lease_until <= %s THEN 1 END) AS stale,"
            f" COUNT(CASE WHEN NOT (TRUE{scope.condition}) THEN 1 END) AS out_of_scope"
            f" FROM (SELECT lease_until, name, version {source} ORDER BY due_at LIMIT {limit}) front",
            [store.dialect.time_value(now), *scope.params, *params],
        )

    found = rows_of_each(store, [query(scope) for scope in scopes])
    return {scope.destination: Front._make(row) for scope, (row,) in zip(scopes, found, strict=True)}


def oldest_due(store: Store, destinations: Sequence[str]) -> dict[str, datetime | None]:
    """Since when a row has been waiting that no live claim covers."""
    times = first_times(store, [Scope(name).due_rows(store) for name in destinations])
    return dict(zip(destinations, times, strict=True))


def names_out_of_scope(store: Store, scope: Scope) -> list[str]:
    return names_out_of_scopes(store, [scope])[scope.destination]


def names_out_of_scopes(store: Store, scopes: Sequence[Scope]) -> dict[str, list[str]]:
    """By destination, a few of the names and versions among the oldest rows that its scope leaves to newer code."""

    def query(scope: Scope) -> Query:
        source, params = Stretch(Phase.READY, scope.destination).rows(store)
        front = f"SELECT name, version {source} ORDER BY due_at LIMIT {FRONT_ROWS}"
        return (
            f"SELECT DISTINCT name, version FROM ({front}) front WHERE NOT (TRUE{scope.condition}) LIMIT 5",
            [*params, *scope.params],
        )

    found = rows_of_each(store, [query(scope) for scope in scopes])
    return {
        scope.destination: [f"{printable(name)} (version {version})" for name, version in sorted(rows)]
        for scope, rows in zip(scopes, found, strict=True)
    }
