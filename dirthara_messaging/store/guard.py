"""Make sure that a handler or command leaves its transaction open and able to commit.

Django's `get_rollback()` does not tell. It stays False when a read or a raw statement fails, although the server may
have rolled everything back, or may answer the commit with a rollback.
"""

import os
import time
from collections.abc import Callable
from typing import Any

from django.db import Error
from django.db.transaction import TransactionManagementError

from .. import compat
from ..exceptions import PermanentFailure
from . import forks
from .dialects import DIALECTS, Connection, Dialect


class TransactionEnded(TransactionManagementError, PermanentFailure):
    """Some writes may have been committed, so a retry could repeat them."""


def end_child(parent: int, error: BaseException | None) -> None:
    """A child of os.fork() that leaves the handler must not go on with its parent's work."""
    if os.getpid() != parent:
        code = error.code or 0 if isinstance(error, SystemExit) else int(error is not None)
        os._exit(code if isinstance(code, int) else 1)


class TransactionGuard:
    """Enter it inside `atomic`, run the user's code, and call `check` before you go on to commit."""

    def __init__(self, connection: Connection, subject: str) -> None:
        self.connection = connection
        self.subject = subject
        # The longest time between two statements, which tells whether a server's timeout ended the session.
        self.longest_pause = 0.0
        # A command may run on a database that cannot hold an outbox.
        self._dialect: Dialect | None = DIALECTS.get(connection.vendor)
        self._was_rolled_back = False

    def __enter__(self) -> "TransactionGuard":
        connection = self.connection
        self._pid, self._driver, self._last_statement_at = os.getpid(), compat.driver_of(connection), time.monotonic()
        # PostgreSQL's drivers begin with the first statement.
        self._has_begun = self._is_open()
        # Where the driver cannot tell, a savepoint does: it ends with its transaction.
        self._savepoint = connection.savepoint() if self._has_begun is None else None
        compat.execute_wrappers(connection).append(self._execute)
        self._is_outermost = compat.ignore_close(connection)
        if self._is_outermost:
            self._was_protected = connection in forks.protected
            forks.protected.add(connection)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        end_child(self._pid, error)
        self.longest_pause = max(self.longest_pause, time.monotonic() - self._last_statement_at)
        compat.execute_wrappers(self.connection).remove(self._execute)
        if self._is_outermost:
            compat.allow_close(self.connection)
            if not self._was_protected:
                forks.protected.discard(self.connection)

    def check(self) -> None:
        end_child(self._pid, None)
        if self.connection.get_rollback() or (self._dialect and self._dialect.is_aborted(self._driver)):
            raise self._broken()
        if self._has_begun and not self._is_open():
            raise self._ended()
        if self._savepoint:
            try:
                self.connection.savepoint_commit(self._savepoint)
            except Error:
                if not compat.is_usable(self.connection):
                    raise
                raise self._ended() from None

    def _execute(self, execute: Callable[..., Any], *arguments: object) -> Any:
        if self._has_begun and not self._is_open():
            # SQLite would commit this statement by itself, and PostgreSQL would begin another transaction.
            raise self._ended()
        self.longest_pause = max(self.longest_pause, time.monotonic() - self._last_statement_at)
        try:
            result = execute(*arguments)
        except Error as error:
            self._was_rolled_back |= self._may_have_rolled_back(error)
            raise
        finally:
            self._last_statement_at = time.monotonic()
        if self._has_begun is False:
            self._has_begun = True
        return result

    def _is_open(self) -> bool | None:
        return self._dialect.is_in_transaction(self._driver) if self._dialect else True

    def _may_have_rolled_back(self, error: Error) -> bool:
        if self._savepoint and self._dialect:
            return self._dialect.is_conflict(error)
        return bool(self._has_begun and not self._is_open())

    def _broken(self) -> TransactionManagementError:
        return TransactionManagementError(
            f"{self.subject} returned from a broken transaction, or went on in it, so its writes were rolled back."
            " To catch a database error, put the statement in a transaction.atomic() of its own."
            " A deadlock can end the whole transaction, so do not catch that."
        )

    def _ended(self) -> TransactionManagementError:
        if self._was_rolled_back:
            return self._broken()
        return TransactionEnded(
            f"{self.subject} ended the transaction that it runs in, so some of its writes may be committed."
            " Remove its COMMIT or ROLLBACK. MySQL and MariaDB also commit at TRUNCATE, CREATE, ALTER and DROP:"
            " run those in transaction.on_commit()."
        )
