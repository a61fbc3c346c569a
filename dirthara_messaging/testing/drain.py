"""The dispatcher's claim, delivery and settling, on the test's own connection."""

from datetime import timedelta
from functools import partial

from .. import compat
from ..destinations import Destination, deliverable_destinations
from ..destinations.batch import Batch
from ..destinations.local import LocalDestination
from ..durations import seconds_in
from ..envelope import Envelope
from ..exceptions import DispatchError, InvalidOption
from ..registry import get_catalog
from ..schema import MAX_SECONDS
from ..store import Store
from ..store.autocommit import is_broken
from ..store.claim import Claimer
from ..store.databases import outbox_aliases, require_outbox_alias
from ..store.due import Scope, having_rows
from ..store.mocked_clock import on_test_clock
from ..store.repair import pass_time
from ..store.stranded import StrandedRows

MAX_ROUNDS = 1_000


def drain_outbox(advance: timedelta | float | None = None, *, using: str | None = None) -> list[Envelope]:
    """Deliver all that is due, and what that publishes in turn. `advance` first lets that much time pass.

    Handlers and projections run. A handler's error is recorded on its row, and raised once its on_failed has run.
    The envelopes of remote destinations are returned, not sent.
    """
    if not abs(seconds := 0 if advance is None else seconds_in(advance)) <= 10 * MAX_SECONDS:
        raise InvalidOption("advance= takes a timedelta or a number of seconds, of up to a hundred years.")
    catalog = get_catalog()
    stores = [Store.using(alias) for alias in ([require_outbox_alias(using)] if using else outbox_aliases())]
    scopes = [(each, each.scope()) for each in deliverable_destinations(catalog)]
    for store in stores:
        store.require_migrated()
        if seconds:
            pass_time(on_test_clock(store), seconds)
        StrandedRows([each.name for each, _ in scopes], store.lend).wake()
    sent: list[Envelope] = []
    for _ in range(MAX_ROUNDS):
        progress = False
        for store in map(on_test_clock, stores):
            due = having_rows(store, [scope.due_rows(store) for _, scope in scopes])
            for (destination, scope), has_rows in zip(scopes, due, strict=True):
                progress |= has_rows and _drain(store, destination, scope, sent)
        if not progress:
            return sent
    raise DispatchError(
        f"Handlers were still publishing after {MAX_ROUNDS} rounds. Look for a cycle among them, or a Snooze(0)."
    )


def _drain(store: Store, destination: Destination, scope: Scope, sent: list[Envelope]) -> bool:
    """Deliver one batch, and say whether that changed anything."""
    catalog, alias = get_catalog(), store.connection.alias
    claimer = Claimer(scope, catalog.settings.service, "drain_outbox", destination.policy.lease_seconds)
    claim = claimer.claim(store, 10_000)
    if claim is None:
        return claimer.only_held_rows
    settled: list[Batch] = []

    def settle(part: Batch) -> None:
        if (part.errors or part.stopped_by) and is_broken(store):
            # A deferred constraint or an on_commit hook has ended the test's transaction. Nothing can be recorded.
            for error in part.errors.values():
                batch.stop(error)
            return
        part.settle(store)
        part.report(alias)
        settled.append(part)

    batch = Batch(claim, destination, on_error=lambda batch: settle(batch.split_finished()))
    batch.around_commit = partial(compat.imitating_commit, store.connection)
    if batch.fail_if_it_crashed_alone():
        pass
    elif destination.is_transactional:
        destination.for_worker().deliver(batch, store)
    else:
        batch.send_each(lambda _, envelope: sent.append(envelope))
    settle(batch)
    if batch.stopped_by:
        raise batch.stopped_by.__cause__ or batch.stopped_by
    failures = [failure for part in settled for failure in part.settlement.failures.values()]
    if isinstance(destination, LocalDestination) and any(each.starts_on_failed for each in failures):
        for _ in range(MAX_ROUNDS):
            if not _drain(store, destination, destination.on_failed_scope(), sent):
                break
    for part in settled:
        for error in part.failures.values():
            raise error
    return True
