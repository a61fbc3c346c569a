"""The transaction around a handler's call, which also acknowledges its rows, and what a lost connection costs."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from django.db import Error
from django.db.transaction import atomic

from .. import compat
from ..exceptions import ConnectionLost, InvalidHandler
from ..store import Store
from ..store.claim import Claim
from ..store.conflicts import rerun_on_conflict
from ..store.guard import TransactionGuard
from ..store.settle import acknowledge, are_runnable, lock_rows
from .outcomes import HookFailed, Interrupted, StopBatch

# A transaction that loses a deadlock or a serialization conflict is run again this often, at no cost.
CONFLICT_RERUNS = 8

_CHANGED_OWN_ROW = (
    "The handler deleted or changed its own outbox row, or replayed an earlier row of its key, so it was rolled back."
    " Leave those rows out, or do it in transaction.on_commit()."
)


class Transactions:
    """Those of one worker."""

    _lock_early: bool | None = None

    def run(self, store: Store, claim: Claim, ids: Sequence[int], handle: Callable[[], None]) -> None:
        rerun_on_conflict(
            store.connection,
            lambda: self._transact(store, claim, ids, handle),
            times=CONFLICT_RERUNS,
            when=store.dialect.is_conflict,
        )

    def _transact(self, store: Store, claim: Claim, ids: Sequence[int], handle: Callable[[], None]) -> None:
        connection, started = store.connection, time.monotonic()
        guard = TransactionGuard(connection, "The handler")
        session, committed = None, False

        def note_commit() -> None:
            nonlocal committed
            committed = True

        try:
            lock_early = self._needs_early_lock(store)
            address = store.dialect.row_address(connection, ids[0]) if lock_early and len(ids) == 1 else ""
            with atomic(using=connection.alias):
                if address and not lock_rows(store, claim, ids, address):
                    # The lease was renewed in between.
                    address = ""
                if lock_early and not address and not lock_rows(store, claim, ids):
                    raise StopBatch
                connection.on_commit(note_commit)
                with guard:
                    session = compat.driver_of(connection)
                    handle()
                    guard.check()
                if not acknowledge(store, claim, ids, address):
                    raise StopBatch
        except StopBatch:
            with suppress(Error):
                if session is not None and are_runnable(store, claim, ids):
                    # The rollback has given the rows back to us. Releasing them would run the handler without end.
                    raise InvalidHandler(_CHANGED_OWN_ROW) from None
            raise
        except BaseException as error:
            if committed:
                raise HookFailed from error
            if session is None:
                raise StopBatch from error
            # Django replaces a connection on which it could not roll back.
            if compat.driver_of(connection) is not session:
                _raise_lost_connection(store, error, guard.longest_pause, time.monotonic() - started)
            raise

    def _needs_early_lock(self, store: Store) -> bool:
        if self._lock_early is None:
            with atomic(using=store.connection.alias):
                self._lock_early = store.dialect.needs_early_lock(store.connection)
        return self._lock_early


def _raise_lost_connection(store: Store, error: BaseException, longest_pause: float, duration: float) -> NoReturn:
    """A handler that outlasted a server's timeout has failed. Any other loss is most likely not the row's fault."""
    timeouts = []
    with suppress(Error):
        # The longest is the dispatcher's own, which only a frozen process reaches.
        ours = store.handler_seconds or float("inf")
        timeouts = [each for each in store.dialect.session_timeouts(store.connection) if each.seconds < ours]
    if passed := [each for each in timeouts if each.seconds <= (longest_pause if each.is_for_idling else duration)]:
        names = " or ".join(f"{each.name} ({each.seconds:g} s)" for each in passed)
        raise ConnectionLost(
            f"The handler outlasted the database's {names}, so the server ended its session."
            " Raise that setting for the dispatcher, or shorten the handler."
        ) from error
    raise _interruption(error)


def outcome_in_autocommit(store: Store, error: BaseException) -> BaseException:
    """The error, or an interruption if the connection is lost. Outside a transaction, Django does not look at that."""
    connection = store.connection
    if compat.in_atomic_block(connection):
        return error
    with suppress(Error):
        compat.connect(connection)
        if compat.is_usable(connection):
            return error
        compat.force_close(connection)
    return _interruption(error)


def _interruption(error: BaseException) -> Interrupted:
    lost = ConnectionLost("The database connection ended while the handler ran. The server's log may say why.")
    interruption = Interrupted()
    interruption.__cause__, lost.__cause__ = lost, error
    return interruption
