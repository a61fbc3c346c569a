"""Write new rows on the caller's connection, in the caller's transaction."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django.db import Error

from .. import compat
from ..schema import (
    MAX_CORRELATION_LENGTH,
    MAX_DESTINATION_LENGTH,
    MAX_KEY_LENGTH,
    MAX_NAME_LENGTH,
    MAX_TENANT_LENGTH,
    MESSAGE_TABLE,
    Phase,
    lane_of,
)
from .charsets import escaped_to_fit, narrow_charset, require_fit
from .mocked_clock import mocked_due_time
from .store import Store


class NewRow(NamedTuple):
    message_id: str
    destination: str
    name: str
    version: int
    size: int
    payload: str
    key: str | None = None
    headers: str | None = None
    correlation_id: str | None = None
    tenant: str | None = None


def insert(
    store: Store,
    rows: Sequence[NewRow],
    *,
    due: float | datetime | None = None,
    deduplicated: bool = False,
    skip_repeats: bool | None = None,
    phase: Phase = Phase.READY,
    note: str = "",
) -> bool:
    """Return whether any row was new. The caller keeps `rows` to about a thousand, and a megabyte or one row.

    `due` is a delay in seconds or a time; such rows take no part in ordering.
    `deduplicated` keeps the rows for DEDUP_SECONDS. It is the default of `skip_repeats`, which leaves out a row
    whose message id is there for that destination. `phase` and `note` store rows that are already finished.
    """
    dialect = store.dialect
    if narrow_charset(store):
        rows, note = [_fitted(store, row, phase) for row in rows], escaped_to_fit(store, note)
    shared: list[tuple[str, str, object]] = []
    if due is not None and (mocked := mocked_due_time(due)):
        shared.append(("due_at", "%s", dialect.time_value(mocked)))
    elif isinstance(due, datetime):
        greatest = "MAX" if dialect.has_one_writer else "GREATEST"
        shared.append(("due_at", f"{greatest}({dialect.now}, %s)", dialect.time_value(due)))
    elif due is not None:
        shared.append(("due_at", dialect.later(dialect.now), due))
    if deduplicated:
        shared.append(("deduplicated", "%s", True))
    if phase is not Phase.READY:
        shared += [("phase", "%s", phase.value), ("last_error", "%s", note)]
    if phase is Phase.DELIVERED:
        shared.append(("delivered_at", dialect.later(dialect.now), 0))

    # Columns that no row needs are left to their defaults, which makes publishing a good deal cheaper.
    columns, template = "message_id, destination, name, version, size, payload", "%s, %s, %s, %s, %s, %s"
    same: tuple[object, ...] = ()
    # A project's migration may publish before the one that adds this column has run.
    has_tenants = bool([row for row in rows if row.tenant])
    if has_extras := has_tenants or bool([row for row in rows if row.key or row.headers]):
        columns += f", {dialect.key}, headers, correlation_id{', tenant' * has_tenants}, lane, in_order"
        template += ", %s" * (5 + has_tenants)
    for column, sql, value in shared:
        columns += f", {column}"
        template += f", {sql}"
        same += (value,)
    values: list[tuple[object, ...]]
    if has_extras:
        ordered, keyless = due is None and phase is Phase.READY, (None, False, *same)
        values = [
            row[: 9 + has_tenants] + ((lane_of(row.key, row.tenant), ordered, *same) if row.key else keyless)
            for row in rows
        ]
    else:
        values = [row[:6] + same for row in rows]

    tail = (
        dialect.ignore_conflict.format(column="id") if (deduplicated if skip_repeats is None else skip_repeats) else ""
    )
    with _Guard(store), store.connection.cursor() as cursor:
        dialect.insert(cursor, f"{MESSAGE_TABLE} ({columns})", f"({template})", tail, values)
        return not tail or dialect.wrote_rows(cursor)


def _fitted(store: Store, row: NewRow, phase: Phase) -> NewRow:
    require_fit(store, row.key or "", "The key", MAX_KEY_LENGTH)
    require_fit(store, row.tenant or "", "The tenant", MAX_TENANT_LENGTH)
    require_fit(store, row.destination, "The destination's name", MAX_DESTINATION_LENGTH)
    if phase is Phase.READY:
        require_fit(store, row.name, "The message's NAME", MAX_NAME_LENGTH)
    payload = escaped_to_fit(store, row.payload)
    return row._replace(
        name=row.name if phase is Phase.READY else escaped_to_fit(store, row.name, MAX_NAME_LENGTH),
        payload=payload,
        size=len(payload.encode()),
        headers=row.headers and escaped_to_fit(store, row.headers),
        # Only for searching: the header has the whole value.
        correlation_id=row.correlation_id and escaped_to_fit(store, row.correlation_id, MAX_CORRELATION_LENGTH),
    )


def insert_once(store: Store, row: NewRow, due: float | datetime | None, other_ids: Sequence[str] = ()) -> bool:
    """Insert a row with a dedup_key, unless its destination has one with its id or with one of `other_ids`."""
    ids = [row.message_id, *other_ids]
    same = f"message_id IN ({', '.join(['%s'] * len(ids))}) AND destination = %s"
    with _Guard(store):
        if not store.dialect.has_one_writer:
            # A repeat that is seen first takes no lock on the stored row, which would keep its dispatcher waiting.
            if store.rows(f"SELECT 1 FROM {MESSAGE_TABLE} WHERE {same}", [*ids, row.destination]):
                return False
        # On SQLite a transaction that reads first may be unable to write. So this looks with a write.
        elif other_ids and store.run(f"UPDATE {MESSAGE_TABLE} SET size = size WHERE {same}", [*ids, row.destination]):
            return False
    with store.dialect.one_waiter(store.connection, row.message_id):
        return insert(store, [row], due=due, deduplicated=True)


class _Guard:
    """Around a statement in the caller's transaction: a missing table leaves it usable, other errors do not."""

    migrated: set[tuple[str, str]] = set()

    def __init__(self, store: Store) -> None:
        self.store = store
        self.database = (store.connection.alias, compat.settings_of(store.connection)["NAME"])

    def __enter__(self) -> None:
        if self.database not in self.migrated:
            if self.store.dialect.table_is_known_absent(self.store.connection):
                raise self.store.not_migrated()
            self.migrated.add(self.database)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error):
            if self.store.dialect.is_missing_table(error):
                self.migrated.discard(self.database)
                raise self.store.not_migrated() from None
            # As the ORM does: the server may have rolled back, so the caller must not go on and commit.
            if compat.in_atomic_block(self.store.connection):
                self.store.connection.set_rollback(True)
