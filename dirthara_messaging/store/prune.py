"""Delete delivered rows and idempotency keys that are past their time, a short batch at a time."""

from datetime import datetime
from typing import NamedTuple

from ..schema import DESTINATION_TABLE, DUE_INDEX, IDEMPOTENCY_TABLE, Phase
from .due import Position
from .stats import reading
from .store import Store

PRUNE_BATCH = 1_000
# A database takes time to free each byte, so a batch of large payloads is cut short.
PRUNE_BATCH_BYTES = 32_000_000


class Expired(NamedTuple):
    """A destination's rows that were delivered more than `seconds` ago, and less than `most_seconds` ago."""

    destination: str
    # Whether rows that remember a dedup_key or an inbound id go too. If not, they only lose their contents.
    forgets_duplicates: bool
    seconds: float
    most_seconds: float | None = None

    def rows(self, store: Store, after: Position | None = None) -> tuple[str, list[object]]:
        """The index serves every condition, so a read that stops at a limit passes no other rows."""
        dialect = store.dialect
        source = (
            f"FROM {dialect.table(DUE_INDEX)} WHERE phase = {Phase.DELIVERED:d} AND destination = %s"
            f" AND due_at <= {dialect.later(dialect.now)}"
        )
        params: list[object] = [self.destination, -self.seconds]
        # Only one lower bound: given two, a database may start its read at the earlier one.
        if after:
            condition, position = dialect.after(*after)
            return f"{source} AND {condition}", params + position
        if self.most_seconds is not None:
            return f"{source} AND due_at > {dialect.later(dialect.now)}", [*params, -self.most_seconds]
        return source, params


class Pruned(NamedTuple):
    deleted: int
    emptied: int
    # Where the next batch starts.
    position: Position
    # The time of the first row that was left, because the batch that delivered it is not yet settled.
    first_left: datetime | None


def without_contents(store: Store) -> str:
    """SQL assignments that leave a row with what deduplication needs. A size of zero marks such a row."""
    return (
        f"size = 0, payload = '', headers = NULL, {store.dialect.key} = NULL, lane = NULL, correlation_id = NULL,"
        " last_error = ''"
    )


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


def prune_batch(store: Store, expired: Expired, after: Position | None, *, dry_run: bool = False) -> Pruned | None:
    """None when no rows were left to look at."""
    dialect = store.dialect
    source, params = expired.rows(store, after)
    with reading(store):
        rows = store.rows(
            f"SELECT id, {dialect.time_text('due_at')}, size, deduplicated, lease_until > {dialect.now} {source}"
            f" ORDER BY due_at, id LIMIT {PRUNE_BATCH}",
            params,
        )
    if not rows:
        return None
    to_delete, to_empty, first_left, room = [], [], None, PRUNE_BATCH_BYTES
    for row_id, due_at, size, deduplicated, is_leased in rows:
        position = (datetime.fromisoformat(due_at), row_id)
        if is_leased:
            first_left = first_left or position[0]
        elif expired.forgets_duplicates or not deduplicated:
            to_delete.append(row_id)
        elif size:
            to_empty.append(row_id)
        if (room := room - size) <= 0:
            break
    if dry_run:
        return Pruned(len(to_delete), len(to_empty), position, first_left)
    if to_delete:
        _record_pruning(store, expired.destination, position[0])
    deleted = _change(store, dialect.delete, to_delete, position[0])
    emptied = _change(store, f"UPDATE {dialect.table()} SET {without_contents(store)}", to_empty, position[0])
    return Pruned(deleted, emptied, position, first_left)


def _change(store: Store, statement: str, ids: list[int], until: datetime) -> int:
    if not ids:
        return 0
    dialect = store.dialect
    # A row may have been replayed since it was found.
    still_expired = dialect.unindexed(f"phase = {Phase.DELIVERED:d} AND due_at <= %s")
    with store.transaction():
        return store.run(f"{statement} WHERE {dialect.among(ids)} AND {still_expired}", [dialect.time_value(until)])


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
