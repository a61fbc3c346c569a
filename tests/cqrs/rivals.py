"""Know when senders are queued behind an idempotency key, in this process or in others."""

from pathlib import Path
from uuid import uuid4

from django.db import connection

from dirthara_messaging.schema import IDEMPOTENCY_TABLE
from tests.support.sessions import other_sessions
from tests.support.waiting import wait_until

_CLAIM = f"INSERT INTO {IDEMPOTENCY_TABLE}"


def as_rival(folder):
    """SQLite does not tell who waits, so a file exists for as long as this connection is claiming a key."""

    def mark(execute, sql, *rest):
        if not sql.startswith((_CLAIM, "BEGIN IMMEDIATE")):
            return execute(sql, *rest)
        (file := Path(folder, f"rival-{uuid4()}")).touch()
        try:
            return execute(sql, *rest)
        finally:
            file.unlink()

    return connection.execute_wrapper(mark)


def wait_for_rivals(folder, count):
    def waiting():
        if connection.vendor == "sqlite":
            return list(folder.glob("rival-*"))
        is_mysql = connection.vendor == "mysql"
        return other_sessions(f"info LIKE '{_CLAIM}%'" if is_mysql else "wait_event_type = 'Lock'")

    wait_until(lambda: len(waiting()) == count, 60, f"{count} rivals to wait for the key")
