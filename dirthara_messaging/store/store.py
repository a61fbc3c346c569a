"""A connection with its dialect, and the outbox's kind of transaction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from django.db import Error, connections
from django.db.transaction import atomic

from .. import compat
from ..exceptions import ConfigurationError, OutboxNotMigrated
from ..schema import APP_LABEL, DESTINATION_TABLE, MAX_ERROR_LENGTH, MESSAGE_TABLE, NEWEST_COLUMN, PUBLISHING_MIGRATION
from .dialects import DIALECTS, Connection

_T = TypeVar("_T")


class Store:
    def __init__(self, connection: Connection, idle_timeout: float = 30, handler_seconds: float | None = None) -> None:
        if connection.vendor not in DIALECTS:
            raise ConfigurationError(
                f'The database "{connection.alias}" cannot hold an outbox. Use PostgreSQL, MariaDB, MySQL or SQLite.'
            )
        self.connection = connection
        self.dialect = DIALECTS[connection.vendor]
        self.idle_timeout = idle_timeout
        # On a handler's connection: how long its transaction may stand idle before the server ends it.
        self.handler_seconds = handler_seconds

    @classmethod
    def using(cls, alias: str) -> "Store":
        """On this thread's connection."""
        return cls(connections[alias])

    def lend(self) -> AbstractContextManager["Store"]:
        """Stands in for a pool's borrow(), where there is only this connection."""
        return nullcontext(self)

    def run(self, sql: str, params: Sequence[object] = ()) -> int:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return int(cursor.rowcount)

    def rows(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return list(cursor.fetchall())

    def column(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        return [row[0] for row in self.rows(sql, params)]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """At READ COMMITTED, whatever the project's own level. Inside an open transaction, a savepoint."""
        if compat.in_atomic_block(self.connection):
            with atomic(using=self.connection.alias):
                yield
            return
        with self.connection.cursor() as cursor:
            try:
                for statement in self.dialect.begin(self.connection, self.idle_timeout):
                    cursor.execute(statement)
                yield
                cursor.execute("COMMIT")
            except BaseException:
                with suppress(Error):
                    cursor.execute("ROLLBACK")
                raise

    def write_text(self, write: Callable[[Callable[[str], str]], _T]) -> _T:
        """Run a transaction that stores an error's text, which it must pass through the function that it is given.

        If the connection or the database lacks one of the characters, it runs again with escapes in their place.
        """
        try:
            return write(str)
        except (Error, UnicodeError) as error:
            if self.dialect.is_conflict(error) or not compat.is_usable(self.connection):
                raise
        return write(lambda text: text.encode("ascii", "backslashreplace").decode()[:MAX_ERROR_LENGTH])

    def lock_destination(self, name: str, columns: str = "1") -> Any:
        """Until the transaction ends, nobody else claims, settles or repairs this destination's keyed rows.

        Returns those columns of the destination's row.
        """
        query = f"SELECT {columns} FROM {DESTINATION_TABLE} WHERE name = %s{self.dialect.for_update}"
        while not (rows := self.rows(query, [name])):
            tail = self.dialect.ignore_conflict.format(column="name")
            self.run(f"INSERT INTO {DESTINATION_TABLE} (name) VALUES (%s){tail}", [name])
        return rows[0]

    def record_outage(self, name: str, error: str) -> None:
        def write(storable: Callable[[str], str]) -> None:
            with self.transaction():
                self.lock_destination(name)
                self.run(
                    f"UPDATE {DESTINATION_TABLE} SET down_since = COALESCE(down_since, {self.dialect.now}),"
                    " last_error = %s WHERE name = %s",
                    [storable(error), name],
                )

        self.write_text(write)

    def record_recovery(self, name: str) -> None:
        with self.transaction():
            self.run(
                f"UPDATE {DESTINATION_TABLE} SET down_since = NULL WHERE name = %s AND down_since IS NOT NULL",
                [name],
            )

    def require_migrated(self, *, fully: bool = True) -> None:
        """Without `fully`, the tables of the first migration are enough."""
        try:
            self.rows(f"SELECT {NEWEST_COLUMN if fully else 1} FROM {MESSAGE_TABLE}, {DESTINATION_TABLE} WHERE 1 = 0")
        except Error as error:
            if self.dialect.is_missing_table(error):
                raise self.not_migrated() from None
            if NEWEST_COLUMN in str(error):
                raise self.not_migrated("has the outbox table of an older version") from None
            raise

    def not_migrated(self, complaint: str = "has no outbox table") -> OutboxNotMigrated:
        alias = self.connection.alias
        if migration := compat.running_migration():
            return OutboxNotMigrated(
                f'The migration {migration} runs before the database "{alias}" has an outbox table.'
                f' Add ("{APP_LABEL}", "{PUBLISHING_MIGRATION}") to its dependencies.'
            )
        option = "" if alias == "default" else f" --database {alias}"
        return OutboxNotMigrated(f'The database "{alias}" {complaint}. Run: manage.py migrate{option}')
