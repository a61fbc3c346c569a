"""The floor: hand-written SQL through Django's cursor, with a lease but no order, retries or types."""

import json
import time
from itertools import count

from django.db import connection, transaction

from ..harness.arrivals import payload, receive_json
from ..harness.clock import seconds_each
from .base import DjangoContender

FLOOR = "raw SQL"
BATCH = 500

_TYPES = {
    # With room in each page a claim changes no index, which is the fastest layout that we know.
    "postgresql": ("bigserial PRIMARY KEY", "uuid", "timestamptz", " WITH (fillfactor = 45)"),
    "mysql": ("bigint AUTO_INCREMENT PRIMARY KEY", "char(32) CHARACTER SET ascii", "datetime", ""),
    "sqlite": ("integer PRIMARY KEY", "char(32)", "datetime", ""),
}
_COLUMNS = "floor_outbox (message_id, destination, name, payload)"
_INSERT = f"INSERT INTO {_COLUMNS} VALUES (%s, %s, %s, %s)"
_DUE = (
    "WHERE state = 0 AND destination = 'sink' AND due_at <= CURRENT_TIMESTAMP"
    f" AND leased_until < {{now}} ORDER BY due_at, id LIMIT {BATCH}"
)
_LEASE = "UPDATE floor_outbox SET leased_until = {now} + 30, attempts = attempts + 1 WHERE "
_FETCHED = "id, message_id, name, attempts, payload"
_ids = count(time.time_ns() << 64)


def _row_of(text):
    return f"{next(_ids):032x}", "sink", "benchmark.order", text


def _row(number):
    return _row_of(json.dumps(payload(number)))


class RawSql(DjangoContender):
    unsettled_sql = "SELECT count(*) FROM floor_outbox WHERE state = 0"

    def __init__(self, database):
        self.set_up(database, migrate=False)
        serial, uuid, moment, storage = _TYPES[connection.vendor]
        with connection.cursor() as cursor:
            cursor.execute(
                f"CREATE TABLE floor_outbox (id {serial}, message_id {uuid} NOT NULL UNIQUE,"
                " destination varchar(150) NOT NULL, name varchar(200) NOT NULL, payload text NOT NULL,"
                " state smallint NOT NULL DEFAULT 0, attempts integer NOT NULL DEFAULT 0,"
                f" leased_until bigint NOT NULL DEFAULT 0, due_at {moment} NOT NULL DEFAULT CURRENT_TIMESTAMP){storage}"
            )
            cursor.execute("CREATE INDEX floor_due ON floor_outbox (state, destination, due_at, id)")
            if connection.vendor == "postgresql":
                for index in ("floor_outbox_pkey", "floor_outbox_message_id_key"):
                    cursor.execute(f"ALTER INDEX {index} SET (fillfactor = 45)")

    def publish(self, number):
        with connection.cursor() as cursor:
            cursor.execute(_INSERT, _row(number))

    def timed_insert(self, text, times, rows=1):
        """The seconds that one statement takes to insert that many rows of this payload."""
        statement = _INSERT + ", (%s, %s, %s, %s)" * (rows - 1)

        def insert(_):
            with connection.cursor() as cursor:
                cursor.execute(statement, [value for _ in range(rows) for value in _row_of(text)])

        with transaction.atomic():
            return seconds_each(insert, range(times))

    def fill(self, numbers):
        with transaction.atomic(savepoint=False), connection.cursor() as cursor:
            if connection.vendor == "postgresql":
                with cursor.copy(f"COPY {_COLUMNS} FROM STDIN") as copy:
                    for number in numbers:
                        copy.write_row(_row(number))
            else:
                cursor.executemany(_INSERT, [_row(number) for number in numbers])

    def drain(self):
        if connection.vendor == "sqlite":
            # A connection keeps the statistics that it first read, which here are those of the warm-up.
            connection.close()
        with connection.cursor() as cursor:
            while rows := _claim(cursor):
                for row in rows:
                    receive_json(row[-1].encode())
                cursor.execute(f"UPDATE floor_outbox SET state = 1, due_at = CURRENT_TIMESTAMP WHERE {_among(rows)}")


class RawSqlSingly(RawSql):
    """The floor of a local handler: the same claim, then for each message one call of libpq that also commits."""

    def drain(self):
        with connection.cursor() as cursor:
            while rows := _claim(cursor):
                for row in rows:
                    receive_json(row[-1].encode())
                    connection.connection.pgconn.exec_(b"UPDATE floor_outbox SET state = 1 WHERE id = %d" % row[0])


def _claim(cursor):
    now = int(time.time())
    due, lease = _DUE.format(now=now), _LEASE.format(now=now)
    if connection.vendor == "mysql":
        with transaction.atomic():
            cursor.execute(f"SELECT {_FETCHED} FROM floor_outbox FORCE INDEX (floor_due) {due} FOR UPDATE SKIP LOCKED")
            if rows := cursor.fetchall():
                cursor.execute(lease + _among(rows))
        return rows
    ids = f"SELECT id FROM floor_outbox {due}"
    if connection.vendor == "postgresql":
        cursor.execute(f"{lease} id = ANY(ARRAY({ids} FOR UPDATE SKIP LOCKED)) RETURNING {_FETCHED}")
    else:
        cursor.execute(f"{lease} id IN ({ids}) RETURNING {_FETCHED}")
    return cursor.fetchall()


def _among(rows):
    ids = ",".join(str(row[0]) for row in rows)
    return f"id = ANY('{{{ids}}}'::bigint[])" if connection.vendor == "postgresql" else f"id IN ({ids})"
