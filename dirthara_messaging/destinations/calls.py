"""The handler calls of one batch: their context, their outcomes, and the search for the bad row of a list."""

from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING

from django.db import Error

from .. import tracing
from ..context import get_middleware, in_tenant
from ..correlation import Cause, current_cause
from ..envelope import Envelope
from ..exceptions import Snooze, UnreadableMessage
from ..store import Store
from ..store.autocommit import AutocommitGuard
from ..store.guard import TransactionEnded
from ..store.on_failed import read_copy
from .batch import Batch
from .failure_log import drop_frames, log_list_failure, log_middleware_failure, summary_of
from .handling import Handling
from .outcomes import HookFailed, StopBatch
from .transactions import outcome_in_autocommit

if TYPE_CHECKING:
    from .local import LocalDestination

# These are the outcome of every row of a list. After TransactionEnded some writes are committed, and calling the
# handler again would repeat them.
_OF_THE_WHOLE_LIST = (StopBatch, HookFailed, Snooze, TransactionEnded)


class HandlerCalls:
    def __init__(self, destination: "LocalDestination", batch: Batch, store: Store) -> None:
        self.destination = destination
        self.batch = batch
        self.store = store
        self._middleware = get_middleware()
        self._is_traced = tracing.enabled()
        self._failed_calls = 0

    def run(self, handling: Handling, rows: Sequence[int]) -> bool:
        """Record the outcome of these rows, and say whether the batch may go on."""
        batch = self.batch
        if batch.blocked_keys and not (rows := batch.unblocked(rows)):
            return True
        if batch.store_for:
            try:
                self.store = batch.store_for(handling.atomic)
            except Error as error:
                batch.stop(error)
        if not batch.begin(rows):
            return False
        # An empty context keeps one call's language, time zone and variables from the next.
        outcome = Context().run(self._call_in_span if self._is_traced else self._call, handling, rows)
        batch.in_flight = None
        if outcome is None:
            return True
        if _needs_search(rows, outcome):
            return self._search(handling, rows, outcome)
        if batch.drops_frames:
            drop_frames(outcome)
        return True

    def _search(self, handling: Handling, rows: Sequence[int], error: BaseException) -> bool:
        """Call each half of a failed list, and so on, until a bad row fails alone."""
        batch, half, failed_before = self.batch, len(rows) // 2, self._failed_calls
        secrets = self.destination.settings.secrets
        summary = None if batch.searched else summary_of(error, secrets)
        drop_frames(error)
        with batch.searching(rows):
            may_go_on = self.run(handling, rows[:half]) and self.run(handling, rows[half:])
        if not may_go_on and batch.deadline:
            # The lease has run out, which on SQLite nothing can prevent. The same search would end the same way.
            batch.suspects.update(rows)
        if summary and may_go_on and self._failed_calls == failed_before:
            log_list_failure(batch.claim.envelopes[rows[0]], len(rows), summary, self.store.connection.alias)
        return may_go_on

    def _call_in_span(self, handling: Handling, rows: Sequence[int]) -> BaseException | None:
        with tracing.delivery_span([self.batch.claim.envelopes[index] for index in rows], local=True):
            outcome = self._call(handling, rows)
            if outcome is not None and not isinstance(outcome, Snooze):
                tracing.mark_failure([_users_error(outcome)])
        return outcome

    def _call(self, handling: Handling, rows: Sequence[int]) -> BaseException | None:
        """Whatever middleware does with an error, the outcome is the handler's if it ran."""
        envelope = self.batch.claim.envelopes[rows[0]]
        if handling.is_on_failed:
            # Such a copy then fails in its handler, where the failure is recorded.
            with suppress(UnreadableMessage):
                envelope, _ = read_copy(envelope)
        current_cause.set(Cause.of(envelope))
        has_begun, has_ended, outcome = False, False, None
        try:
            with in_tenant(envelope.tenant, self.store.connection), self._middleware.around_handler(envelope):
                has_begun = True
                outcome = self._run_handler(handling, rows, envelope)
                has_ended = True
                if outcome is not None:
                    raise _users_error(outcome)
        except BaseException as error:
            if not has_begun:
                return self._fail(rows, outcome_in_autocommit(self.store, error))
            if not has_ended:
                # The outcome could not be recorded.
                raise
            if outcome is None:
                return self._fail(rows, _after_commit(error))
            if error is not _users_error(outcome):
                log_middleware_failure(envelope, error, self.store.connection.alias, self.destination.settings.secrets)
        if outcome is None:
            self.batch.record_delivered(rows)
        return outcome

    def _run_handler(self, handling: Handling, rows: Sequence[int], first: Envelope) -> BaseException | None:
        """A failure is settled and logged here, inside the middleware's context."""
        batch, store, is_done = self.batch, self.store, False
        try:
            if batch.around_commit is None:
                self._handle(handling, rows, first)
            else:
                with batch.around_commit():
                    self._handle(handling, rows, first)
                    is_done = True
        except BaseException as error:  # A handler's sys.exit() is a failed attempt too.
            if is_done:
                return self._fail(rows, _after_commit(error))
            return self._fail(rows, error if handling.atomic else outcome_in_autocommit(store, error))
        return None

    def _handle(self, handling: Handling, rows: Sequence[int], first: Envelope) -> None:
        claim, store = self.batch.claim, self.store
        if len(rows) == 1:
            ids, envelopes = [claim.ids[rows[0]]], [claim.envelopes[rows[0]]]
        else:
            ids, envelopes = [claim.ids[index] for index in rows], [claim.envelopes[index] for index in rows]
        if not handling.atomic:
            with AutocommitGuard(store):
                self.destination.handle(store, envelopes)
            return

        def in_transaction() -> None:
            self._middleware.in_transaction(first)
            self.destination.handle(store, envelopes)

        self.destination.transactions.run(store, claim, ids, in_transaction)
        self.batch.commits += 1

    def _fail(self, rows: Sequence[int], outcome: BaseException) -> BaseException:
        if not _needs_search(rows, outcome):
            self._failed_calls += 1
            self.batch.record_failed_call(rows, outcome)
        return outcome


def _needs_search(rows: Sequence[int], outcome: BaseException) -> bool:
    return len(rows) > 1 and not isinstance(outcome, _OF_THE_WHOLE_LIST)


def _after_commit(error: BaseException) -> HookFailed:
    outcome = HookFailed()
    outcome.__cause__ = error
    return outcome


def _users_error(outcome: BaseException) -> BaseException:
    return outcome.__cause__ or outcome if isinstance(outcome, StopBatch | HookFailed) else outcome
