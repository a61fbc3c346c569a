"""Look at the table without changing it. Each read follows an index and stops at a limit."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import NamedTuple

from ...schema import DUE_INDEX, LANE_INDEX, Phase
from ...text import printable
from .due import Scope
from .store import Store

# How many of the oldest due rows are searched for leases and unknown names, unless most of them are such.
FRONT_ROWS = 2_000


def reading(store: Store) -> AbstractContextManager[None]:
    """Keeps PostgreSQL on the indexes. On SQLite a transaction of ours would take the write lock."""
    return nullcontext() if store.dialect.has_one_writer else store.transaction()


def destinations_in(store: Store, phase: Phase) -> Iterator[str]:
    return _skip_through(store, f"{store.dialect.table(DUE_INDEX)} WHERE phase = {phase:d}")


def destinations_of(store: Store, lane: int) -> Iterator[str]:
    return _skip_through(store, f"{store.dialect.table(LANE_INDEX)} WHERE lane = {lane:d}")


def _skip_through(store: Store, source: str) -> Iterator[str]:
    """From one destination in an index to the next, where DISTINCT would read all of it."""
    query = f"SELECT destination FROM {source}"
    found = store.column(f"{query} ORDER BY destination LIMIT 1")
    while found:
        yield found[0]
        found = store.column(f"{query} AND destination > %s ORDER BY destination LIMIT 1", found)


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
    counts: list[int] = []
    for start in range(0, len(stretches), 200):
        sources = [stretch.rows(store) for stretch in stretches[start : start + 200]]
        counters = ", ".join(
            f"(SELECT COUNT(*) FROM (SELECT 1 AS one {source} ORDER BY due_at LIMIT {limit}) counted)"
            for source, _ in sources
        )
        counts += store.rows(f"SELECT {counters}", [param for _, params in sources for param in params])[0]
    return counts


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


def read_front(store: Store, scope: Scope, now: datetime, limit: int) -> Front:
    """No index covers leases or names. Claims take the oldest rows, so that is where leases are."""
    source, params = Stretch(Phase.READY, scope.destination, until=now).rows(store)
    (row,) = store.rows(
        "SELECT COUNT(*), COUNT(lease_until), COUNT(CASE WHEN lease_until <= %s THEN 1 END),"
        f" COUNT(CASE WHEN NOT (TRUE{scope.condition}) THEN 1 END)"
        f" FROM (SELECT lease_until, name, version {source} ORDER BY due_at LIMIT {limit}) front",
        [store.dialect.time_value(now), *scope.params, *params],
    )
    return Front._make(row)


def oldest_due(store: Store, destination: str) -> datetime | None:
    """Since when a row has been waiting that no live claim covers."""
    source, params = Scope(destination).due_rows(store)
    found = store.column(f"SELECT {store.dialect.time_text('due_at')} {source} ORDER BY due_at LIMIT 1", params)
    return datetime.fromisoformat(found[0]) if found else None


def names_out_of_scope(store: Store, scope: Scope) -> list[str]:
    """A few of the names and versions among the oldest rows that the scope leaves to newer code."""
    source, params = Stretch(Phase.READY, scope.destination).rows(store)
    found = store.rows(
        f"SELECT DISTINCT name, version FROM (SELECT name, version {source} ORDER BY due_at LIMIT {FRONT_ROWS}) front"
        f" WHERE NOT (TRUE{scope.condition}) LIMIT 5",
        [*params, *scope.params],
    )
    return [f"{printable(name)} (version {version})" for name, version in sorted(found)]
