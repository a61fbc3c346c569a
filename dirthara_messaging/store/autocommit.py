"""Make sure that a handler with atomic=False leaves no transaction open, which the next handler would write into."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.db import Error
from django.db.transaction import TransactionManagementError, atomic

from .. import compat
from . import forks
from .guard import end_child
from .store import Store

_BEGINS_NOTHING = re.compile(r"\s*(SELECT|INSERT|UPDATE|DELETE|SAVEPOINT|RELEASE)\b", re.IGNORECASE)


def is_broken(store: Store) -> bool:
    """Whether the connection is in an atomic block that can only roll back."""
    connection = store.connection
    return compat.in_atomic_block(connection) and (
        connection.get_rollback() or store.dialect.is_aborted(compat.driver_of(connection))
    )


class AutocommitGuard:
    """Around the handler. What it left open is rolled back, and is an error."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.connection = store.connection
        # Whether it ran a statement such as BEGIN, where the driver cannot tell what came of that.
        self._may_have_begun = False

    def __enter__(self) -> None:
        connection, self._pid = self.connection, os.getpid()
        # Only drain_outbox() comes here in a transaction, which is the test's own.
        self._savepoint = connection.savepoint() if compat.in_atomic_block(connection) else None
        self._is_in_tests_block = compat.in_transaction(connection)
        self._was_protected = connection in forks.protected
        if not self._was_protected:
            forks.protected.add(connection)
        self._is_watching = not self._savepoint and self._is_open() is None
        if self._is_watching:
            compat.execute_wrappers(connection).append(self._execute)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        end_child(self._pid, error)
        if self._is_watching:
            compat.execute_wrappers(self.connection).remove(self._execute)
        if not self._was_protected:
            forks.protected.discard(self.connection)
        was_open = not self._is_in_tests_block and self._end_djangos_transaction()
        if self._savepoint:
            self._keep_tests_transaction_usable(self._savepoint)
        elif self._has_raw_transaction():
            was_open = True
            # The server rolls back, and forgets a SET autocommit as well.
            with suppress(Error):
                compat.force_close(self.connection)
        if was_open and error is None:
            raise TransactionManagementError(
                "The handler left a transaction open, so that transaction was rolled back."
                " Commit it, best by using `with transaction.atomic():`."
            )

    def _execute(self, execute: Callable[..., Any], sql: object, *arguments: object) -> Any:
        self._may_have_begun |= not (isinstance(sql, str) and _BEGINS_NOTHING.match(sql))
        return execute(sql, *arguments)

    def _is_open(self) -> bool | None:
        driver = compat.driver_of(self.connection)
        return None if driver is None else self.store.dialect.is_in_transaction(driver)

    def _end_djangos_transaction(self) -> bool:
        connection = self.connection
        if not compat.in_transaction(connection):
            return False
        while compat.in_atomic_block(connection) and compat.in_transaction(connection):
            # Any atomic() can leave the innermost block. An error makes it roll back.
            atomic(using=connection.alias).__exit__(Error, Error(), None)
        if compat.in_transaction(connection):
            connection.rollback()
            connection.set_autocommit(True)
        return True

    def _has_raw_transaction(self) -> bool:
        if (is_open := self._is_open()) is not None:
            # A lost connection reads as open.
            return is_open and (
                self.store.dialect.is_aborted(compat.driver_of(self.connection)) or compat.is_usable(self.connection)
            )
        if not self._may_have_begun or compat.driver_of(self.connection) is None:
            return False
        try:
            # Outside a transaction, a savepoint ends with its own statement.
            self.store.run("SAVEPOINT dirthara_probe")
            self.store.run("RELEASE SAVEPOINT dirthara_probe")
        except Error:
            return False
        return True

    def _keep_tests_transaction_usable(self, savepoint: str) -> None:
        """In autocommit a failed statement does no harm, but here it may have broken the test's transaction."""
        connection = self.connection
        if is_broken(self.store):
            connection.set_rollback(False)
            connection.savepoint_rollback(savepoint)
        connection.savepoint_commit(savepoint)
