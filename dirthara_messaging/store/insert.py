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
from .dialects import Dialect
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


class Replacement(NamedTuple):
    """What a row with a replace_key has in addition."""

    replace_key: str
    lane: int
    # When the first of the messages that it replaces was published. None is now.
    waiting_since: datetime | None
    # It is due no later than this: a time, which may have passed, or seconds from now.
    latest: float | datetime | None


# A column, the SQL for its value, and that SQL's parameters.
_Column = tuple[str, str, tuple[object, ...]]


def insert(
    store: Store,
    rows: Sequence[NewRow],
    *,
    due: float | datetime | None = None,
    deduplicated: bool = False,
    skip_repeats: bool | None = None,
    phase: Phase = Phase.READY,
    note: str = "",
    replacement: Replacement | None = None,
) -> bool:
    """Return whether any row was new. The caller keeps `rows` to about a thousand, and a megabyte or one row.

    `due` is a delay in seconds or a time; such rows take no part in their key's order.
    `deduplicated` keeps the rows for DEDUP_SECONDS. It is the default of `skip_repeats`, which leaves out a row
    whose message id is there for that destination. `phase` and `note` store rows that are already finished.
    """
    dialect = store.dialect
    # Asking the driver costs more than a look at one row.
    if not (len(rows) == 1 and _is_ascii(rows[0], note)) and narrow_charset(store):
        rows, note = [_fitted(store, row, phase) for row in rows], escaped_to_fit(store, note)
    shared: list[_Column] = []
    if replacement:
        shared += _replacement_columns(dialect, due, replacement)
    elif due is not None:
        shared.append(("due_at", *_time(dialect, due)))
    if deduplicated:
        shared.append(("deduplicated", "%s", (True,)))
    if phase is not Phase.READY:
        shared += [("phase", "%s", (phase.value,)), ("last_error", "%s", (note,))]
        if phase is Phase.DELIVERED:
            shared.append(("delivered_at", dialect.later(dialect.now), (0,)))

    # Columns that no row needs are left to their defaults, which makes publishing a good deal cheaper.
    # It also lets a project's migration publish before the newer columns exist.
    columns, template = "message_id, destination, name, version, size, payload", "%s, %s, %s, %s, %s, %s"
    same: tuple[object, ...] = ()
    if has_extras := replacement or [row for row in rows if row.key or row.headers or row.tenant]:
        has_tenants = any(row.tenant for row in rows)
        columns += f", {dialect.key}, headers, correlation_id{', tenant' * has_tenants}, lane, in_order"
        template += ", %s" * (5 + has_tenants)
    for column, sql, params in shared:
        columns += f", {column}"
        template += f", {sql}"
        same += params
    values: list[tuple[object, ...]]
    if not has_extras:
        values = [row[:6] + same for row in rows]
    elif replacement:
        values = [(*row[: 9 + has_tenants], replacement.lane, True, *same) for row in rows]
    else:
        width, ordered, keyless = 9 + has_tenants, due is None and phase is Phase.READY, (None, False, *same)
        values = [
            row[:width] + ((lane_of(row.key, row.tenant), ordered, *same) if row.key else keyless) for row in rows
        ]

    tail = (
        dialect.ignore_conflict.format(column="id") if (deduplicated if skip_repeats is None else skip_repeats) else ""
    )
    with CallerGuard(store), store.connection.cursor() as cursor:
        dialect.insert(cursor, f"{MESSAGE_TABLE} ({columns})", f"({template})", tail, values)
        return not tail or dialect.wrote_rows(cursor)


def _time(dialect: Dialect, due: float | datetime) -> tuple[str, tuple[object, ...]]:
    """SQL and its parameters for that many seconds from now, or for that time. It is never in the past."""
    if mocked := mocked_due_time(due):
        return "%s", (dialect.time_value(mocked),)
    if isinstance(due, datetime):
        return f"{dialect.greatest}({dialect.now}, %s)", (dialect.time_value(due),)
    return dialect.later(dialect.now), (due,)


def _replacement_columns(dialect: Dialect, due: float | datetime | None, replacement: Replacement) -> list[_Column]:
    def exactly(time: float | datetime) -> tuple[str, tuple[object, ...]]:
        return ("%s", (dialect.time_value(time),)) if isinstance(time, datetime) else _time(dialect, time)

    sql, params = (dialect.now, ()) if due is None else _time(dialect, due)
    if replacement.latest is not None:
        latest, more = exactly(replacement.latest)
        sql, params = f"{dialect.least}({sql}, {latest})", params + more
    return [
        ("replace_key", "%s", (replacement.replace_key,)),
        ("waiting_since", *exactly(replacement.waiting_since or 0)),
        ("due_at", sql, params),
    ]


def _is_ascii(row: NewRow, note: str) -> bool:
    texts = f"{row.destination}{row.name}{row.key}{row.headers}{row.correlation_id}{row.tenant}{note}"
    return texts.isascii() and row.payload.isascii()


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


def insert_once(store: Store, row: NewRow, due: float | datetime | None, other_ids: Sequence[str] = ()) -> str | None:
    """Insert a row with a dedup_key. If its destination has its id or one of `other_ids`, return that id instead."""
    ids = [row.message_id, *other_ids]
    same = f"message_id IN ({', '.join(['%s'] * len(ids))}) AND destination = %s"
    params = [*ids, row.destination]
    with CallerGuard(store):
        # A repeat that is seen first takes no lock on the stored row, which would keep its dispatcher waiting.
        # On SQLite a transaction that reads first may be unable to write. So there this looks with a write.
        must_read = not store.dialect.has_one_writer or (
            other_ids and store.run(f"UPDATE {MESSAGE_TABLE} SET size = size WHERE {same}", params)
        )
        if must_read and (stored := store.column(f"SELECT message_id FROM {MESSAGE_TABLE} WHERE {same}", params)):
            return str(stored[0])
    with store.dialect.one_waiter(store.connection, row.message_id):
        return None if insert(store, [row], due=due, deduplicated=True) else row.message_id


class CallerGuard:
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
