"""The transport `local`: run each row's handlers in a transaction that also acknowledges the row."""

import inspect
import time
from contextlib import nullcontext, suppress
from functools import partial
from typing import NoReturn

from django.db import Error
from django.db.transaction import atomic

from .. import compat, tracing
from ..context import get_middleware, in_tenant
from ..correlation import Cause, current_cause
from ..envelope import Envelope
from ..exceptions import ConnectionLost, InvalidHandler
from ..store import Store
from ..store.claim import Claim
from ..store.conflicts import rerun_on_conflict
from ..store.due import Scope
from ..store.guard import TransactionGuard
from ..store.settle import acknowledge, is_runnable, lock_row
from .base import Destination
from .batch import Batch, HookFailed, Interrupted, StopBatch

# A transaction that loses a deadlock or a serialization conflict is run again this often, at no cost.
CONFLICT_RERUNS = 8

UNKNOWN_NAME_REMEDY = "Deploy the code that handles them, list an old name in its class's ALIASES, or discard them."
_CHANGED_OWN_ROW = (
    "The handler deleted or changed its own outbox row, or replayed an earlier row of its key, so it was rolled back."
    " Leave those rows out, or do it in transaction.on_commit()."
)


class LocalDestination(Destination):
    is_dispatched = True
    is_transactional = True
    _lock_early: bool | None = None

    @property
    def can_deliver(self) -> bool:
        return bool(self.catalog.handlers_at(self.name))

    def scope(self) -> Scope:
        """Names and versions that this process does not know are left to newer code."""
        kinds = [self.catalog.types[cls] for cls in self.catalog.handlers_at(self.name)]
        return Scope.of_names(self.name, {name: kind.version for kind in kinds for name in kind.names})

    def deliver(self, batch: Batch, store: Store) -> None:
        batch.send_each(partial(self._deliver, store, batch.claim, tracing.enabled()))

    def handle(self, store: Store, envelope: Envelope) -> None:
        """Inside the row's transaction."""
        kind = self.catalog.by_name[envelope.name]
        message = kind.decode(envelope.version, envelope.payload)
        for handler in self.catalog.handlers_at(self.name)[kind.cls]:
            result = handler.call(message, envelope) if handler.takes_envelope else handler.call(message)
            if result is not None and (inspect.isgenerator(result) or inspect.isasyncgen(result)):
                raise InvalidHandler(f"{handler.place} returned a generator, which ran nothing. Remove the yield.")

    def _deliver(self, store: Store, claim: Claim, traced: bool, index: int, envelope: Envelope) -> None:
        current_cause.set(Cause.of(envelope))
        with (
            tracing.delivery_span([envelope], local=True) if traced else nullcontext(),
            in_tenant(envelope.tenant, store.connection),
            get_middleware().around_handler(envelope),
        ):
            transact = partial(self._transact, store, claim, claim.ids[index], envelope)
            rerun_on_conflict(store.connection, transact, times=CONFLICT_RERUNS, when=store.dialect.is_conflict)

    def _transact(self, store: Store, claim: Claim, row_id: int, envelope: Envelope) -> None:
        connection, started = store.connection, time.monotonic()
        guard = TransactionGuard(connection, "The handler")
        session, committed = None, False

        def note_commit() -> None:
            nonlocal committed
            committed = True

        try:
            lock_early = self._needs_early_lock(store)
            address = store.dialect.row_address(connection, row_id) if lock_early else ""
            with atomic(using=connection.alias):
                if address and not lock_row(store, claim, row_id, address):
                    # The lease was renewed in between.
                    address = ""
                if lock_early and not address and not lock_row(store, claim, row_id):
                    raise StopBatch
                connection.on_commit(note_commit)
                with guard:
                    session = compat.driver_of(connection)
                    get_middleware().in_transaction(envelope)
                    self.handle(store, envelope)
                    guard.check()
                if not acknowledge(store, claim, row_id, address):
                    raise StopBatch
        except StopBatch:
            with suppress(Error):
                if session is not None and is_runnable(store, claim, row_id):
                    # The rollback has given the row back to us. Releasing it would run the handler again without end.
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
    lost = ConnectionLost("The database connection ended while the handler ran. The server's log may say why.")
    lost.__cause__ = error
    raise Interrupted from lost
