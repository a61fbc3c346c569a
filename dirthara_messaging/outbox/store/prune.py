"""Delete delivered rows and idempotency keys that are past their time, a short batch at a time."""

from datetime import datetime
from typing import NamedTuple

from ...schema import DESTINATION_TABLE, DUE_INDEX, IDEMPOTENCY_TABLE, Phase
from .store import Store

PRUNE_BATCH = 1_000


class Expired(NamedTuple):
    """A destination's delivered rows of one kind that were delivered more than `seconds` ago."""

    destination: str
    deduplicated: bool
    seconds: float

    def rows(self, store: Store, since: datetime | None = None) -> tuple[str, list[object]]:
        """`since` skips what an earlier pass went through, such as the other kind's rows."""
        dialect = store.dialect
        source = (
            f"FROM {dialect.table(DUE_INDEX)} WHERE phase = {Phase.DELIVERED:d} AND destination = %s"
            f" AND deduplicated = %s AND due_at <= {dialect.later(dialect.now)}"
        )
        params: list[object] = [self.destination, self.deduplicated, -self.seconds]
        if since is None:
            return source, params
        return f"{source} AND due_at >= %s", [*params, dialect.time_value(since)]


def _record_pruning(store: Store, destination: str, until: datetime) -> None:
    """In a transaction of its own, so that no claim waits for a DELETE."""
    value = store.dialect.time_value(until)
    with store.transaction():
        store.lock_destination(destination)
        store.run(
            f"UPDATE {DESTINATION_TABLE} SET pruned_until = %s"
            " WHERE name = %s AND (pruned_until IS NULL OR pruned_until < %s)",
            [value, destination, value],
        )


def prune_batch(store: Store, expired: Expired, since: datetime | None) -> tuple[int, datetime] | None:
    """Return how many rows went and the `since` for the next batch, or None when none were left."""
    dialect = store.dialect
    source, params = expired.rows(store, since)
    with store.transaction():
        rows = store.rows(
            f"SELECT id, {dialect.time_text('due_at')} {source} ORDER BY due_at LIMIT {PRUNE_BATCH}", params
        )
    if not rows:
        return None
    until = datetime.fromisoformat(rows[-1][1])
    _record_pruning(store, expired.destination, until)
    # A row may have been replayed since it was found.
    still_expired = dialect.unindexed(f"phase = {Phase.DELIVERED:d} AND due_at <= %s")
    with store.transaction():
        count = store.run(
            f"{dialect.delete} WHERE {dialect.among([row[0] for row in rows])} AND {still_expired}",
            [dialect.time_value(until)],
        )
    return count, until


def count_expired(store: Store, expired: Expired) -> int:
    source, params = expired.rows(store)
    return int(store.column(f"SELECT COUNT(*) {source}", params)[0])


def prune_keys_batch(store: Store) -> int:
    dialect = store.dialect
    expired = f"FROM {IDEMPOTENCY_TABLE} WHERE expires_at <= {dialect.now}"
    # Asking first keeps an idle dispatcher away from SQLite's write lock.
    if not store.rows(f"SELECT 1 {expired} ORDER BY expires_at LIMIT 1"):
        return 0
    with store.transaction():
        digests = store.column(f"SELECT digest {expired} ORDER BY expires_at LIMIT 500{dialect.skip_locked}")
        if digests:
            store.run(
                f"DELETE FROM {IDEMPOTENCY_TABLE} WHERE digest IN ({', '.join(['%s'] * len(digests))})",
                digests,
            )
    return len(digests)


def clock(store: Store) -> datetime:
    return datetime.fromisoformat(store.column(f"SELECT {store.dialect.time_text(store.dialect.now)}")[0])
