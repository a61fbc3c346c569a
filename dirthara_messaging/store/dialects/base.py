import os
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from ... import compat
from ...schema import LANE_INDEX, MESSAGE_TABLE

# Django's DatabaseWrapper, whose useful attributes differ by backend.
Connection = Any

# How long a dispatcher waits for a lock before it lets go of its connection and tries again.
LOCK_WAIT_SECONDS = 2


class Writers(NamedTuple):
    """Any row up to `last_id` that is not committed belongs to one of these transactions."""

    last_id: int
    transactions: frozenset[str]


class SessionTimeout(NamedTuple):
    name: str
    seconds: float
    # It limits the time between two statements. Otherwise it limits the whole transaction.
    is_for_idling: bool = True


class Charset(NamedTuple):
    """A character set that cannot hold all of Unicode."""

    name: str
    codec: str
    remedy: str
    highest: int = sys.maxunicode
    # Whether Python's codec takes only characters that the server takes too.
    is_exact: bool = True
    # Whether a column's length is in bytes of UTF-8.
    counts_bytes: bool = False


def as_range(ids: Collection[int]) -> str | None:
    """A condition for ids that have no gap, as is common in a backlog. It needs one index lookup, not one per id."""
    if len(ids) > 1 and (last := max(ids)) - (first := min(ids)) + 1 == len(ids) == len(set(ids)):
        return f"(id BETWEEN {first} AND {last})"
    return None


class Dialect(ABC):
    now: str
    key = '"key"'
    message_id = "message_id"
    greatest, least = "GREATEST", "LEAST"
    for_update = " FOR UPDATE"
    skip_locked = " FOR UPDATE SKIP LOCKED"
    ignore_conflict = " ON CONFLICT DO NOTHING"
    delete = f"DELETE FROM {MESSAGE_TABLE}"
    # Further columns to select, whose values change when the table may have started to use old ids again.
    generation = ""
    # Whether a locking read also locks the first index entry after its range.
    locks_past_range = False
    has_returning = False
    has_one_writer = False
    has_notify = False

    @abstractmethod
    def later(self, start: str) -> str:
        """SQL for the time `start` plus a parameter in seconds."""

    @abstractmethod
    def time_text(self, column: str) -> str:
        """SQL for the time as ISO text with its offset, which Python parses faster than any driver does."""

    @abstractmethod
    def begin(self, connection: Connection, idle_timeout: float) -> Sequence[str]:
        """Open a transaction that reads what is committed. The server ends it if idle for `idle_timeout`."""

    @abstractmethod
    def is_conflict(self, error: BaseException) -> bool:
        """Whether the transaction lost to another and may simply be run again."""

    @abstractmethod
    def is_missing_table(self, error: BaseException) -> bool: ...

    @abstractmethod
    def needs_early_lock(self, connection: Connection) -> bool:
        """Whether a handler's transaction must lock its row first. At its isolation level, a later lock would fail
        if the row had changed meanwhile."""

    @abstractmethod
    def abort(self, connection: Connection) -> None:
        """From another thread, end the connection and its transaction."""

    def remember_session(self, driver: Any) -> None:  # noqa: B027
        """On a dispatcher's new connection, note what abort() and stop_waiting() cannot ask for later."""

    def socket_number(self, driver: Any) -> int:
        return int(driver.fileno())

    def stop_waiting(self, connection: Connection) -> None:
        """From another thread, fail a call that the server does not answer."""
        # Shutting the socket fails the blocked call and leaves the fd to the driver. SQLite has none.
        with (
            suppress(Exception),
            socket.socket(fileno=os.dup(self.socket_number(compat.driver_of(connection)))) as duplicate,
        ):
            duplicate.shutdown(socket.SHUT_RDWR)

    def time_value(self, moment: datetime) -> object:
        return moment.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")

    def time_literal(self, moment: datetime) -> str:
        return f"TIMESTAMP '{self.time_value(moment)}'"

    def table(self, index: str | None = None) -> str:
        """The message table, read through this index or else by id."""
        return MESSAGE_TABLE

    def among(self, ids: Collection[int]) -> str:
        return f"id IN ({','.join(map(str, ids))})"

    def among_messages(self, message_ids: Collection[str]) -> str:
        # The ids are our own UUIDs. As literals they cost a fraction of what parameters do.
        listed = "','".join(message_ids)
        return f"message_id IN ('{listed}')"

    def after(self, due_at: datetime, row_id: int) -> tuple[str, list[object]]:
        return "(due_at, id) > (%s, %s)", [self.time_value(due_at), row_id]

    def equal_by_id(self, column: str) -> tuple[str, tuple[str, ...]]:
        """A condition and an order that read the rows with one value by id, through that column's index."""
        return f"{column} = %s", ("id",)

    def select_lanes(
        self,
        columns: str,
        params: Sequence[object],
        destination: str,
        depths: Mapping[int, int],
        starts: Mapping[int, int],
        condition: str,
    ) -> Iterable[tuple[str, list[object]]]:
        """Statements that together read the first `depth` rows of each lane. A lane has no row below its start."""
        lanes = iter(depths.items())
        while chunk := list(islice(lanes, 100)):
            selects = (
                f"SELECT * FROM (SELECT {columns} FROM {self.table(LANE_INDEX)} WHERE lane = {lane}"
                f" AND destination = %s AND in_order = TRUE{condition} ORDER BY id LIMIT {depth}) first_rows"
                for lane, depth in chunk
            )
            yield " UNION ALL ".join(selects), [*params, destination] * len(chunk)

    def select_whole_lanes(
        self, columns: str, lanes: Collection[int], destinations: Sequence[str], condition: str
    ) -> tuple[str, list[object]]:
        """A statement that reads short lanes at any of these destinations, but not their delivered rows."""
        return (
            f"SELECT {columns} FROM {self.table(LANE_INDEX)} WHERE lane IN ({','.join(map(str, lanes))})"
            f" AND destination IN ({', '.join(['%s'] * len(destinations))}) AND in_order = TRUE{condition}",
            [*destinations],
        )

    @abstractmethod
    def lock_row_if(self, connection: Connection, row_id: int, condition: str, *, wait: bool) -> bool:
        """In the project's own transaction, at any isolation level: lock a row that was just read, if it still meets
        the condition. Otherwise leave it unlocked. Without `wait`, pass over a row that another transaction has locked.
        """

    def open_writers(self, connection: Connection) -> Writers | None:
        """None where the database does not tell, and so no lane gets a bookmark."""
        return None

    def insert(self, cursor: Any, into: str, row: str, tail: str, rows: Sequence[Sequence[object]]) -> None:
        values = ",".join([row] * len(rows))
        cursor.execute(f"INSERT INTO {into} VALUES {values}{tail}", [value for each in rows for value in each])

    def wrote_rows(self, cursor: Any) -> bool:
        """After an insert that leaves out repeats, whether any row was new."""
        return bool(cursor.rowcount)

    def narrow_charset(self, driver: Any) -> Charset | None:
        """What limits the text that this connection can store, without asking the server."""
        return None

    def one_waiter(self, connection: Connection, name: str) -> AbstractContextManager[object]:
        """Wrap the insert of a unique value for which several transactions may be waiting."""
        return nullcontext()

    def table_is_known_absent(self, connection: Connection) -> bool:
        """Asked before the first insert, where a failed statement would spoil the caller's transaction."""
        return False

    def client_options(self, timeout: float, *, for_handlers: bool) -> dict[str, object]:
        """Driver options for a dispatcher's own connections."""
        return {}

    def with_all_of_unicode(self, options: dict[str, Any]) -> dict[str, Any]:
        """The project's driver options, changed for a connection that runs only the outbox's own SQL."""
        return options

    def session_settings(self, idle_timeout: float, handler_seconds: float | None) -> str | None:
        """SQL for a dispatcher's own new connection, for what begin() cannot set."""
        return None

    def is_in_transaction(self, driver: Any) -> bool | None:
        """Whether the server has a transaction open, without asking it. None where the driver cannot tell."""
        return None

    def is_aborted(self, driver: Any) -> bool:
        """Whether a statement has failed, so that the server would answer a commit with a rollback."""
        return False

    def session_timeouts(self, connection: Connection) -> list[SessionTimeout]:
        """The settings by which the server ends a session. Those that are turned off are left out."""
        return []

    def row_address(self, connection: Connection, row_id: int) -> str:
        """An `AND` term that finds the row without an index, until it is next changed. Empty where none is needed."""
        return ""

    def limit_idling(self, seconds: float) -> str:
        """An `AND` term that is always true, and sets this transaction's idle timeout. Empty if the session has one."""
        return ""

    def unindexed(self, condition: str) -> str:
        """The same condition, written so that the planner uses no index for it. Use it beside a more exact one."""
        return f"({condition}) IS TRUE"
