"""Idempotency keys: one statement claims a key, and one stores the result. The primary key makes rivals wait.

When a key's writer rolls back, InnoDB deadlocks all but one of those who wait on its row. So on MySQL the two
statements also take and release a named lock, at which all but one rival wait instead.
"""

from django.db import Error

from .. import compat
from ..schema import IDEMPOTENCY_TABLE as TABLE
from .charsets import escaped_to_fit
from .dialects.mysql import TAKE_LOCK, lock_name, release_lock
from .store import Store

# The fingerprint and the result.
Row = tuple[str, str | None]


def claim(store: Store, digest: str, fingerprint: str, ttl: float) -> Row | None:
    """Take a key that is new or expired, or return its row."""
    try:
        return (_claim_on_mysql if _is_mysql(store) else _claim)(store, digest, fingerprint, ttl)
    except Error as error:
        if store.dialect.is_missing_table(error):
            raise store.not_migrated() from None
        raise


def _claim(store: Store, digest: str, fingerprint: str, ttl: float) -> Row | None:
    now = store.dialect.now
    taken = store.run(
        f"INSERT INTO {TABLE} (digest, fingerprint, expires_at) VALUES (%s, %s, {store.dialect.later(now)})"
        " ON CONFLICT (digest) DO UPDATE SET fingerprint = excluded.fingerprint, result = NULL,"
        f" expires_at = excluded.expires_at WHERE {TABLE}.expires_at <= {now}",
        [digest, fingerprint, ttl],
    )
    return None if taken else store.rows(f"SELECT fingerprint, result FROM {TABLE} WHERE digest = %s", [digest])[0]


def _claim_on_mysql(store: Store, digest: str, fingerprint: str, ttl: float) -> Row | None:
    now, lock = store.dialect.now, lock_name(store.connection, digest)
    if compat.in_nested_block(store.connection):
        # An outer transaction may have this key already, and must not queue behind a rival that waits for it.
        query = f"SELECT fingerprint, result FROM {TABLE} WHERE digest = %s AND expires_at > {now}"
        if rows := store.rows(query, [digest]):
            return rows[0][0], rows[0][1]
    with store.connection.cursor() as cursor:
        # The row count cannot tell a new row from an unchanged one, so LAST_INSERT_ID carries the answer.
        # An expired row is only locked here; complete() overwrites it.
        cursor.execute(
            f"INSERT INTO {TABLE} (digest, fingerprint, expires_at)"
            f" VALUES (%s, IF({TAKE_LOCK}, %s, %s), {store.dialect.later(now)})"
            f" ON DUPLICATE KEY UPDATE result = IF(LAST_INSERT_ID(expires_at > {now}), result, NULL)",
            [digest, lock, fingerprint, fingerprint, ttl],
        )
        if not cursor.lastrowid:
            return None
    # A locking read sees the row even from an older snapshot.
    query = f"SELECT fingerprint, result, RELEASE_LOCK(%s) FROM {TABLE} WHERE digest = %s FOR UPDATE"
    first_fingerprint, result, _ = store.rows(query, [lock, digest])[0]
    return first_fingerprint, result


def complete(store: Store, digest: str, fingerprint: str, ttl: float, result: str) -> None:
    value, params = "%s", [fingerprint]
    if _is_mysql(store):
        value, params = "IF(RELEASE_LOCK(%s), %s, %s)", [lock_name(store.connection, digest), fingerprint, fingerprint]
    store.run(
        f"UPDATE {TABLE} SET fingerprint = {value}, result = %s,"
        f" expires_at = {store.dialect.later(store.dialect.now)} WHERE digest = %s",
        [*params, escaped_to_fit(store, result), ttl, digest],
    )


def release(store: Store, digest: str) -> None:
    """After a rollback, which takes the row but leaves a named lock."""
    if _is_mysql(store):
        release_lock(store.connection, digest)


def _is_mysql(store: Store) -> bool:
    return bool(store.connection.vendor == "mysql")
