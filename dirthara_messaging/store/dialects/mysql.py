"""MySQL and MariaDB."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import datetime
from time import monotonic, sleep
from typing import Any

from django.db import Error

from ... import compat
from ...schema import MESSAGE_TABLE
from .base import LOCK_WAIT_SECONDS, Charset, Connection, Dialect, SessionTimeout


def _code(error: BaseException) -> object:
    return error.args[0] if isinstance(error, Error) and error.args else None


# A lock that lasts longer than this is not a claim's.
_CLAIM_SECONDS = 1.0

# SQL that takes a lock_name(). After the timeout a waiter goes on: a unique index is what guards the value.
TAKE_LOCK = "GET_LOCK(%s, @@innodb_lock_wait_timeout)"


def lock_name(connection: Connection, name: str) -> str:
    """Named locks belong to the whole server, and take 64 characters."""
    return hashlib.sha256(f"{compat.settings_of(connection)['NAME']}/{name}".encode()).hexdigest()


def release_lock(connection: Connection, name: str) -> None:
    # The driver's own cursor works in a transaction that is marked for rollback. A lost session holds no lock.
    with suppress(Exception), closing(compat.driver_of(connection).cursor()) as cursor:
        cursor.execute("DO RELEASE_LOCK(%s)", [lock_name(connection, name)])


def _first_row(connection: Connection, sql: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()


class MySQL(Dialect):
    now = "UTC_TIMESTAMP(6)"
    key = "`key`"
    # The entry after a claim's range is another destination's oldest row.
    locks_past_range = True
    # Only this form takes an index hint. Without one, a DELETE of many ids may scan, and wait on, the table.
    delete = f"DELETE {MESSAGE_TABLE} FROM {MESSAGE_TABLE} FORCE INDEX (PRIMARY)"
    # INSERT IGNORE would also truncate values.
    ignore_conflict = " ON DUPLICATE KEY UPDATE {column} = {column}"

    def later(self, start: str) -> str:
        return f"{start} + INTERVAL ROUND(%s * 1000000) MICROSECOND"

    def time_text(self, column: str) -> str:
        return f"CONCAT({column}, 'Z')"

    def begin(self, connection: Connection, idle_timeout: float) -> Sequence[str]:
        # READ COMMITTED takes no gap locks, so publishers never wait for us.
        return ["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "START TRANSACTION"]

    def session_settings(self, idle_timeout: float, handler_seconds: float | None) -> str:
        if handler_seconds:
            return f"SET SESSION wait_timeout = {math.ceil(handler_seconds)}"
        return f"SET SESSION wait_timeout = {math.ceil(idle_timeout)}, innodb_lock_wait_timeout = {LOCK_WAIT_SECONDS}"

    def table(self, index: str | None = None) -> str:
        return f"{MESSAGE_TABLE} FORCE INDEX ({index or 'PRIMARY'})"

    def after(self, due_at: datetime, row_id: int) -> tuple[str, list[object]]:
        # MySQL does not use an index range for `(due_at, id) > (…)`.
        value = self.time_value(due_at)
        return "(due_at > %s OR due_at = %s AND id > %s)", [value, value, row_id]

    def narrow_charset(self, driver: Any) -> Charset | None:
        # Our columns are utf8mb4, but a narrower connection refuses an emoji, or turns it into "?".
        if (name := driver.character_set_name()) == "utf8mb4":
            return None
        remedy = 'set "charset" to "utf8mb4" in its OPTIONS'
        return Charset(name, driver.encoding, remedy, 0xFFFF, is_exact=name in ("utf8", "utf8mb3", "latin1"))

    def with_all_of_unicode(self, options: dict[str, Any]) -> dict[str, Any]:
        # A collation belongs to one character set.
        return {name: value for name, value in options.items() if name != "collation"} | {"charset": "utf8mb4"}

    def wrote_rows(self, cursor: Any) -> bool:
        # Django connects with FOUND_ROWS, under which a repeat counts as a row. Only a new row yields an id.
        return bool(cursor.lastrowid)

    @contextmanager
    def one_waiter(self, connection: Connection, name: str) -> Iterator[None]:
        # When its writer rolls back, InnoDB deadlocks all but one of those who wait on a unique value.
        # So the others wait here.
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT {TAKE_LOCK}", [lock_name(connection, name)])
        try:
            yield
        finally:
            release_lock(connection, name)

    def lock_row_if(self, connection: Connection, row_id: int, condition: str, *, wait: bool) -> bool:
        # InnoDB keeps a lock that it waited for, even if the row no longer fits. So look until a claim has let go.
        # It also keeps the lock of a lookup by one id, which the 0 prevents.
        try_lock = f"SELECT 1 FROM {self.table()} WHERE id IN (0, {row_id}) AND {condition}{self.skip_locked}"
        by_id = f"SELECT {condition} FROM {self.table()} WHERE id = {row_id}"
        # Above READ COMMITTED it keeps every lock, reads are stale, and skipping a row locks the gap in which all new
        # rows go. So there a second connection looks.
        reads_fresh = compat.mysql_isolation_level(connection) in ("read committed", "read uncommitted")
        deadline = monotonic() + _CLAIM_SECONDS
        with nullcontext(connection) if reads_fresh else closing(compat.copy_connection(connection)) as looker:
            if not reads_fresh:
                looker.set_autocommit(True)
            while not (is_free := _first_row(looker, try_lock)):
                if (fits := _first_row(looker, by_id)) is None:
                    # It was deleted, or is the caller's own, which no other connection sees.
                    break
                if not (fits[0] and wait):
                    return False
                if monotonic() > deadline:
                    break
                sleep(0.005)
        if is_free and reads_fresh:
            return True
        return bool((locked := _first_row(connection, by_id + self.for_update)) and locked[0])

    def is_conflict(self, error: BaseException) -> bool:
        return _code(error) in (1020, 1205, 1213)

    def is_missing_table(self, error: BaseException) -> bool:
        return _code(error) == 1146

    def needs_early_lock(self, connection: Connection) -> bool:
        if compat.mysql_isolation_level(connection) == "read committed":
            return False
        with connection.cursor() as cursor:
            cursor.execute("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'")
            return any(value == "ON" for _, value in cursor.fetchall())

    def session_timeouts(self, connection: Connection) -> list[SessionTimeout]:
        with connection.cursor() as cursor:
            # Only MariaDB has the last three.
            cursor.execute(
                "SHOW SESSION VARIABLES WHERE Value <> '0' AND Variable_name IN ('wait_timeout',"
                " 'idle_transaction_timeout', 'idle_write_transaction_timeout', 'idle_readonly_transaction_timeout')"
            )
            return [SessionTimeout(name, int(value)) for name, value in cursor.fetchall()]

    def client_options(self, timeout: float, *, for_handlers: bool) -> dict[str, object]:
        names = ["connect_timeout"] if for_handlers else ["connect_timeout", "read_timeout", "write_timeout"]
        return dict.fromkeys(names, math.ceil(timeout))

    def remember_session(self, driver: Any) -> None:
        # While a query runs, mysqlclient answers no other thread.
        driver.outbox_thread_id = driver.thread_id()
        with suppress(AttributeError):  # PyMySQL does not tell.
            driver.outbox_socket_number = driver.fileno()

    def socket_number(self, driver: Any) -> int:
        return int(driver.outbox_socket_number)

    def abort(self, connection: Connection) -> None:
        with suppress(Exception), closing(compat.copy_connection(connection)) as other, other.cursor() as cursor:
            cursor.execute(f"KILL {compat.driver_of(connection).outbox_thread_id:d}")
