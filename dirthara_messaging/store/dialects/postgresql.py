import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.db import Error
from django.db.transaction import atomic

from ... import compat
from ...schema import MESSAGE_TABLE
from .base import LOCK_WAIT_SECONDS, Charset, Connection, Dialect, SessionTimeout, Writers, as_range

_COPY_FROM_ROWS = 16
# Far more than the concurrent publishers of one replace_key can leave.
_WHOLE_LANE_ROWS = 10_000
# libpq's transaction statuses, which both drivers pass on.
_IDLE, _IN_ERROR = 0, 3


def _sqlstate(error: BaseException) -> object:
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


def _array(numbers: Iterable[int]) -> str:
    return f"'{{{','.join(map(str, numbers))}}}'::bigint[]"


def _ask(connection: Connection, condition: str) -> bool:
    # The driver's own cursor keeps the query out of a test's assertNumQueries.
    compat.require_unbroken_transaction(connection)
    with compat.driver_errors(connection), compat.driver_of(connection).cursor() as cursor:
        cursor.execute(f"SELECT {condition}")
        return bool(cursor.fetchone()[0])


def _can_copy(connection: Connection) -> bool:
    # Row-level security forbids COPY. It depends on the role, which can change with each transaction.
    is_psycopg_3 = compat.driver_name(connection) == "psycopg"
    return is_psycopg_3 and not _ask(connection, f"row_security_active('{MESSAGE_TABLE}')")


class PostgreSQL(Dialect):
    now = "statement_timestamp()"
    message_id = "message_id::text"
    generation = f", pg_postmaster_start_time()::text, pg_relation_filenode('{MESSAGE_TABLE}')"
    has_returning = True
    has_notify = True

    def later(self, start: str) -> str:
        return f"{start} + make_interval(secs => %s)"

    def time_text(self, column: str) -> str:
        # A bare cast would keep the column's name, and ORDER BY would then sort the text.
        return f"{column}::text || ''"

    def time_value(self, moment: datetime) -> object:
        return moment

    def time_literal(self, moment: datetime) -> str:
        return f"TIMESTAMPTZ '{moment.isoformat()}'"

    def begin(self, connection: Connection, idle_timeout: float) -> Sequence[str]:
        # A queue's statistics are always stale, so we turn off every plan but an index scan.
        settings = dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off") | {
            "lock_timeout": f"{LOCK_WAIT_SECONDS}s",
            "idle_in_transaction_session_timeout": f"{math.ceil(idle_timeout)}s",
        }
        # They end with the transaction, so no session state is left for a pooler to hand on.
        calls = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
        statements = ["BEGIN ISOLATION LEVEL READ COMMITTED", f"SELECT {calls}"]
        # One round trip, unless psycopg may prepare the text, which must then be a single statement.
        may_prepare = getattr(compat.driver_of(connection), "prepare_threshold", None) is not None
        return statements if may_prepare else ["; ".join(statements)]

    def among(self, ids: Collection[int]) -> str:
        return as_range(ids) or f"id = ANY({_array(ids)})"

    def among_messages(self, message_ids: Collection[str]) -> str:
        # The subquery keeps the planner from making an estimate for each id.
        return f"message_id = ANY((SELECT '{{{','.join(message_ids)}}}'::uuid[])::uuid[])"

    def equal_by_id(self, column: str) -> tuple[str, tuple[str, ...]]:
        # PostgreSQL takes no hints, and for `column = value ORDER BY id` it may walk the primary key.
        return f"{column} = ANY(ARRAY[%s])", (column, "id")

    def select_lanes(
        self,
        columns: str,
        params: Sequence[object],
        destination: str,
        depths: Mapping[int, int],
        starts: Mapping[int, int],
        condition: str,
    ) -> Iterable[tuple[str, list[object]]]:
        # With `in_order = TRUE ORDER BY id` the planner may walk the primary key instead.
        first_ids = _array([starts.get(lane, 0) for lane in depths])
        yield (
            f"SELECT first_rows.* FROM unnest({_array(depths)}, {_array(depths.values())}, {first_ids})"
            " wanted(number, depth, start),"
            f" LATERAL (SELECT {columns} FROM {MESSAGE_TABLE} WHERE lane = number AND destination = %s"
            f" AND (in_order, id) >= (TRUE, start){condition} ORDER BY in_order, id LIMIT depth) first_rows",
            [*params, destination],
        )

    def select_whole_lanes(
        self, columns: str, lanes: Collection[int], destinations: Sequence[str], condition: str
    ) -> tuple[str, list[object]]:
        # This runs with the project's planner settings. The order and the limit make the index the cheapest plan.
        return (
            f"SELECT lane_rows.* FROM unnest({_array(lanes)}) lanes(number), unnest(%s::text[]) places(place),"
            f" LATERAL (SELECT {columns} FROM {MESSAGE_TABLE} WHERE lane = number AND destination = place"
            f" AND in_order >= TRUE{condition} ORDER BY in_order, id LIMIT {_WHOLE_LANE_ROWS}) lane_rows",
            [list(destinations)],
        )

    def lock_row_if(self, connection: Connection, row_id: int, condition: str, *, wait: bool) -> bool:
        lock = self.for_update if wait else self.skip_locked
        try:
            # A row that changed during the statement is locked even if it no longer fits. A savepoint lets go of it.
            with atomic(using=connection.alias), connection.cursor() as cursor:
                cursor.execute(f"SELECT 1 FROM {MESSAGE_TABLE} WHERE id = {row_id} AND {condition}{lock}")
                if not (is_locked := bool(cursor.fetchall())):
                    connection.set_rollback(True)
                return is_locked
        except Error as error:
            # Above READ COMMITTED: the row has changed since the transaction's snapshot.
            if _sqlstate(error) == "40001":
                return False
            raise

    def open_writers(self, connection: Connection) -> Writers | None:
        # An INSERT takes this lock before it draws an id, and keeps it until its commit is visible.
        # The last id comes from the statement's snapshot, which is taken before pg_locks is read.
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT (SELECT COALESCE(MAX(id), 0) FROM {MESSAGE_TABLE}), array_agg(virtualtransaction),"
                " bool_or(pid IS NULL) FROM pg_locks"
                f" WHERE relation = '{MESSAGE_TABLE}'::regclass AND mode = 'RowExclusiveLock'"
            )
            last_id, transactions, any_is_prepared = cursor.fetchone()
        # A transaction that was prepared for a two-phase commit stays open under another id.
        return None if any_is_prepared else Writers(last_id, frozenset(transactions or ()))

    def insert(self, cursor: Any, into: str, row: str, tail: str, rows: Sequence[Sequence[object]]) -> None:
        # COPY takes no expression and no ON CONFLICT.
        if len(rows) < _COPY_FROM_ROWS or tail or row.strip("(%s, )") or not _can_copy(compat.connection_of(cursor)):
            super().insert(cursor, into, row, tail, rows)
            return

        def copy_rows(sql: str, *_: object) -> None:
            with cursor.copy(sql) as copy:
                for each in rows:
                    copy.write_row(each)

        compat.execute_with(copy_rows, cursor, f"COPY {into} FROM STDIN")

    def narrow_charset(self, driver: Any) -> Charset | None:
        # Django's connections always speak UTF8, which the server converts.
        if (name := driver.info.parameter_status("server_encoding")) == "UTF8":
            return None
        remedy = "use a database with the encoding UTF8"
        if name == "SQL_ASCII":
            return Charset(name, "utf8", remedy, counts_bytes=True)
        codec = name.replace("WIN", "cp").replace("KOI8", "koi8_")
        return Charset(name, codec, remedy, is_exact=not name.startswith(("EUC", "MULE")))

    def is_conflict(self, error: BaseException) -> bool:
        return _sqlstate(error) in ("40001", "40P01", "55P03")

    def is_missing_table(self, error: BaseException) -> bool:
        return _sqlstate(error) == "42P01"

    def table_is_known_absent(self, connection: Connection) -> bool:
        return _ask(connection, f"to_regclass('{MESSAGE_TABLE}') IS NULL")

    def needs_early_lock(self, connection: Connection) -> bool:
        with connection.cursor() as cursor:
            cursor.execute("SHOW transaction_isolation")
            return cursor.fetchone()[0] in ("repeatable read", "serializable")

    def client_options(self, timeout: float, *, for_handlers: bool) -> dict[str, object]:
        return {"connect_timeout": math.ceil(timeout)}

    def abort(self, connection: Connection) -> None:
        # The server notices a closed socket only between statements.
        with suppress(Exception):
            driver = compat.driver_of(connection)
            driver.cancel_safe(timeout=1) if hasattr(driver, "cancel_safe") else driver.cancel()
        self.stop_waiting(connection)

    def is_in_transaction(self, driver: Any) -> bool:
        return bool(driver.info.transaction_status != _IDLE)

    def is_aborted(self, driver: Any) -> bool:
        return bool(driver.info.transaction_status == _IN_ERROR)

    def session_timeouts(self, connection: Connection) -> list[SessionTimeout]:
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT name, setting FROM pg_settings WHERE setting <> '0'"
                " AND name IN ('idle_in_transaction_session_timeout', 'idle_session_timeout', 'transaction_timeout')"
            )
            return [SessionTimeout(name, int(value) / 1000, "idle" in name) for name, value in cursor.fetchall()]

    def row_address(self, connection: Connection, row_id: int) -> str:
        # Under SERIALIZABLE, two handlers that read and then write one page of an index would conflict.
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT ctid::text FROM {MESSAGE_TABLE} WHERE id = {row_id}")
            return "".join(f" AND ctid = '{address}'" for (address,) in cursor.fetchall())

    def limit_idling(self, seconds: float) -> str:
        return f" AND set_config('idle_in_transaction_session_timeout', '{math.ceil(seconds)}s', true) IS NOT NULL"
