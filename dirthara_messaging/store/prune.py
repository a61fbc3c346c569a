"""Delete delivered rows, idempotency keys and records of actions that are past their time, a short batch at a time."""

from datetime import datetime
from typing import NamedTuple

from django.db import Error

from ..schema import ACTION_TABLE, DESTINATION_TABLE, DUE_INDEX, IDEMPOTENCY_TABLE, Phase
from .due import Position
from .stats import reading
from .store import Store

PRUNE_BATCH = 1_000
# A database takes time to free each byte, so a batch of large payloads is cut short.
PRUNE_BATCH_BYTES = 32_000_000
COUNT_STEP = 10_000


class Expired(NamedTuple):
    """A destination's rows that were delivered more than `seconds` ago, and less than `most_seconds` ago."""

    destination: str
    # Whether rows that remember a dedup_key or an inbound id go too. If not, they only lose their contents.
    forgets_duplicates: bool
    seconds: float
    most_seconds: float | None = None
    # The time that "ago" counts from. None is the present.
    as_of: datetime | None = None

    def rows(self, store: Store, after: Position | None = None) -> tuple[str, list[object]]:
        """The index serves every condition, so a read that stops at a limit passes no other rows."""
        dialect = store.dialect
        earlier = _earlier(store, self.as_of)
        source = (
            f"FROM {dialect.table(DUE_INDEX)} WHERE phase = {Phase.DELIVERED:d} AND destination = %s"
            f" AND due_at <= {earlier}"
        )
        params: list[object] = [self.destination, -self.seconds]
        # Only one lower bound: given two, a database may start its read at the earlier one.
        if after:
            condition, position = dialect.after(*after)
            return f"{source} AND {condition}", params + position
        if self.most_seconds is not None:
            return f"{source} AND due_at > {earlier}", [*params, -self.most_seconds]
        return source, params


class ExpiredRecords(NamedTuple):
    """The rows of one of the small tables whose `column` is more than `seconds` ago."""

    table: str
    key: str
    column: str
    seconds: float = 0
    as_of: datetime | None = None

    def rows(self, store: Store) -> tuple[str, list[object]]:
        return f"FROM {self.table} WHERE {self.column} <= {_earlier(store, self.as_of)}", [-self.seconds]


EXPIRED_KEYS = ExpiredRecords(IDEMPOTENCY_TABLE, "digest", "expires_at")


def expired_history(seconds: float) -> ExpiredRecords:
    return ExpiredRecords(ACTION_TABLE, "id", "created_at", seconds)


def _earlier(store: Store, as_of: datetime | None) -> str:
    dialect = store.dialect
    return dialect.later(dialect.time_literal(as_of) if as_of else dialect.now)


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


def prune_records_batch(store: Store, expired: ExpiredRecords) -> int:
    source, params = expired.rows(store)
    select = f"SELECT {expired.key} {source} ORDER BY {expired.column}"
    # Asking first keeps an idle dispatcher away from SQLite's write lock.
    if not _finds_any(store, f"{select} LIMIT 1", params):
        return 0
    with store.transaction():
        if keys := store.column(f"{select} LIMIT 500{store.dialect.skip_locked}", params):
            store.run(f"DELETE FROM {expired.table} WHERE {expired.key} IN ({', '.join(['%s'] * len(keys))})", keys)
    return len(keys)


def count_records(store: Store, expired: ExpiredRecords) -> int:
    """In steps along the index, so that no statement reads much more than COUNT_STEP rows."""
    dialect, column = store.dialect, expired.column
    source, params = expired.rows(store)
    if not _finds_any(store, f"SELECT 1 {source} ORDER BY {column} LIMIT 1", params):
        return 0
    count, rest = 0, source
    edge = f"SELECT {dialect.time_text(column)} AS edge {{}} ORDER BY {column} LIMIT 1 OFFSET {COUNT_STEP}"
    with reading(store):
        while found := store.column(edge.format(rest), params):
            until = dialect.time_literal(datetime.fromisoformat(found[0]))
            count += store.column(f"SELECT COUNT(*) {rest} AND {column} <= {until}", params)[0]
            rest = f"{source} AND {column} > {until}"
        return count + int(store.column(f"SELECT COUNT(*) {rest}", params)[0])


def _finds_any(store: Store, sql: str, params: list[object]) -> bool:
    """A table that is not migrated yet has no rows. It must not stop a dispatcher."""
    try:
        return bool(store.rows(sql, params))
    except Error as error:
        if store.dialect.is_missing_table(error):
            return False
        raise


def clock(store: Store) -> datetime:
    return datetime.fromisoformat(store.column(f"SELECT {store.dialect.time_text(store.dialect.now)}")[0])
