from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.db import OperationalError

from ... import compat
from ...schema import MESSAGE_TABLE
from .base import Connection, Dialect, as_range

# Times compare as text, so the clock's three decimals are padded to the six that Django writes.
_FORMAT = "'%%Y-%%m-%%d %%H:%%M:%%f000'"


class SQLite(Dialect):
    now = f"strftime({_FORMAT}, 'now')"
    greatest, least = "MAX", "MIN"
    for_update = skip_locked = ""
    has_one_writer = True

    def later(self, start: str) -> str:
        return f"strftime({_FORMAT}, {start}, printf('%%.3f seconds', %s))"

    def time_text(self, column: str) -> str:
        return f"{column} || 'Z'"

    def time_literal(self, moment: datetime) -> str:
        return f"'{self.time_value(moment)}'"

    def begin(self, connection: Connection, idle_timeout: float) -> Sequence[str]:
        # A transaction that reads first fails at once when another writer gets in before it writes.
        return ["BEGIN IMMEDIATE"]

    def session_settings(self, idle_timeout: float, handler_seconds: float | None) -> str:
        # Otherwise each UPDATE of a batch would copy the pages that it changes to a temporary file.
        return "PRAGMA temp_store = MEMORY"

    def table(self, index: str | None = None) -> str:
        return f"{MESSAGE_TABLE} INDEXED BY {index}" if index else f"{MESSAGE_TABLE} NOT INDEXED"

    def among(self, ids: Collection[int]) -> str:
        if condition := as_range(ids):
            return condition
        # With statistics from when the table was small, SQLite would scan all of it rather than look up each id.
        return f"({super().among(ids)} AND id BETWEEN {min(ids, default=0)} AND {max(ids, default=0)})"

    def insert(self, cursor: Any, into: str, row: str, tail: str, rows: Sequence[Sequence[object]]) -> None:
        cursor.executemany(f"INSERT INTO {into} VALUES {row}{tail}", rows)

    def lock_row_if(self, connection: Connection, row_id: int, condition: str, *, wait: bool) -> bool:
        # The caller has had the only write lock since it read the row.
        return True

    def is_conflict(self, error: BaseException) -> bool:
        return isinstance(error, OperationalError) and "is locked" in str(error)

    def is_missing_table(self, error: BaseException) -> bool:
        return isinstance(error, OperationalError) and "no such table" in str(error)

    def needs_early_lock(self, connection: Connection) -> bool:
        return True

    def is_in_transaction(self, driver: Any) -> bool:
        return bool(driver.in_transaction)

    def abort(self, connection: Connection) -> None:
        import sqlite3  # Not every Python is built with it.

        with suppress(Exception):
            compat.driver_of(connection).interrupt()
            # Once this rolls back, the thread's next write would be committed at once. So refuse them all.
            compat.driver_of(connection).set_authorizer(
                lambda action, *_: sqlite3.SQLITE_OK if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_DENY
            )
            compat.driver_of(connection).rollback()
