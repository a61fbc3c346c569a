"""A claim on its way out: what became of each row."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial

from .. import compat, signals
from ..envelope import Envelope
from ..exceptions import MessageAbandoned, SendTimeout, Snooze, TransportUnavailable
from ..store import Store
from ..store.claim import Claim
from ..store.settle import RAN_ALONE, Settlement, settle
from .base import Destination
from .failure_log import log_failure
from .outcomes import HookFailed, Interrupted, StopBatch, failure_of


@dataclass(eq=False)
class Batch:
    """Rows are known by their index in the claim."""

    claim: Claim
    destination: Destination
    # On the monotonic clock. No send starts after either: the lease may be gone, or others should get a share.
    valid_until: float = float("inf")
    deadline: float = float("inf")
    # Called after each failed send of a row, with the batch.
    on_error: Callable[["Batch"], None] | None = None
    # Whether an error's traceback is dropped once it has been reported.
    drops_frames: bool = False
    # Gives the store for an atomic handler or for another, where they cannot share one.
    store_for: Callable[[bool], Store] | None = None
    # Around each handler's transaction, for a test in which nothing really commits.
    around_commit: Callable[[], AbstractContextManager[object]] | None = None
    # When the send that is under way began, and its rows.
    in_flight: tuple[float, Sequence[int]] | None = None
    # How many rows were delivered or failed, with those that another batch settles.
    answered: int = 0
    delivered: list[int] = field(default_factory=list)
    # How many handlers' transactions have acknowledged their own rows.
    commits: int = 0
    errors: dict[int, BaseException] = field(default_factory=dict)
    outages: dict[int, TransportUnavailable] = field(default_factory=dict)
    # The rows among `errors` that lost their database connection.
    interrupted: set[int] = field(default_factory=set)
    # The rows of a list that lost its connection or ran out of time. Any one may be the cause, so each will run alone.
    suspects: set[int] = field(default_factory=set)
    # The rows of a failed list, while it is searched for the bad one.
    searched: Sequence[int] = ()
    # Rows that another batch settles, after a split.
    excluded: frozenset[int] = frozenset()
    stopped_by: StopBatch | None = None
    overran: bool = False
    # The supervisor settles it, so the errors of its aborted connection are not the rows' own.
    taken_over: bool = False
    # Keys whose later rows must stay unsent, each with its tenant.
    blocked_keys: set[tuple[str | None, str | None]] = field(default_factory=set)
    settlement: Settlement = field(default_factory=Settlement)
    # The supervisor splits a batch while its worker sends. A success takes no lock, which would slow a drain.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def own_claim(self) -> Claim:
        """The claim, without the rows that another batch settles."""
        if not (excluded := self.excluded):
            return self.claim
        claim = self.claim
        own = [index for index in range(len(claim.ids)) if index not in excluded]
        return replace(claim, ids=[claim.ids[at] for at in own], envelopes=[claim.envelopes[at] for at in own])

    @property
    def failures(self) -> dict[int, BaseException]:
        """The errors, without the rows that only asked to run later."""
        errors = list(self.errors.items())
        return {index: error for index, error in errors if not isinstance(error, Snooze) or index in self.delivered}

    def begin(self, rows: Sequence[int]) -> bool:
        """This needs no lock. A batch is split only during a send, and only when it is past its deadline."""
        now = time.monotonic()
        # A search goes on past the deadline, or the next claim would start it again. Only a stop ends it.
        if now >= self.valid_until or (now >= self.deadline and not (self.searched and self.deadline)):
            return False
        self.in_flight = (now, rows)
        return True

    @contextmanager
    def searching(self, rows: Sequence[int]) -> Iterator[None]:
        """Keep a failed list's rows in this batch until each has had its turn."""
        with self._lock:
            outer, self.searched = self.searched, self.searched or rows
        try:
            yield
        finally:
            with self._lock:
                self.searched = outer

    def block_key(self, envelope: Envelope) -> None:
        if envelope.key:
            self.blocked_keys.add((envelope.tenant, envelope.key))

    def is_blocked(self, envelope: Envelope) -> bool:
        return (envelope.tenant, envelope.key) in self.blocked_keys

    def unblocked(self, rows: Sequence[int]) -> Sequence[int]:
        envelopes = self.claim.envelopes
        return [index for index in rows if not self.is_blocked(envelopes[index])] if self.blocked_keys else rows

    def stop(self, cause: BaseException) -> None:
        self.deadline, self.stopped_by = 0, StopBatch()
        self.stopped_by.__cause__ = cause

    def record_delivered(self, rows: Sequence[int]) -> None:
        self.answered += len(rows)
        self.delivered.extend(rows)

    def record_failed_call(self, rows: Sequence[int], error: BaseException) -> None:
        """Give the outcome of a handler's call to all of its rows, and have it settled and reported now."""
        self.in_flight = None
        if isinstance(error, HookFailed):
            self.commits += 1
            self.record(rows[0], error)
            self.record_delivered(rows[1:])
        elif isinstance(error, Interrupted) and len(rows) > 1:
            self.suspects.update(() if self.taken_over else rows)
            self.stop(error)
        else:
            for index in rows:
                self.record(index, error)
        if self.errors and self.on_error and not self.taken_over and not self.overran:
            self.on_error(self)

    def time_out(self, rows: Sequence[int], error: SendTimeout) -> None:
        self.deadline, self.overran = 0, True
        if self.destination.is_transactional and len(rows) > 1:
            self.suspects.update(rows)
        else:
            self.errors.update(dict.fromkeys(rows, error))

    def record(self, index: int, error: BaseException | None) -> None:
        """None is success."""
        if error is None:
            self.answered += 1
            self.delivered.append(index)
            return
        with self._lock:
            self.answered += not isinstance(error, StopBatch | TransportUnavailable)
            if isinstance(error, HookFailed):
                self.delivered.append(index)
                self.errors[index] = error.__cause__ or error
            elif not self.taken_over:
                self._record_failure(index, error)

    def _record_failure(self, index: int, error: BaseException) -> None:
        self.block_key(self.claim.envelopes[index])
        if isinstance(error, StopBatch):
            self.deadline, self.stopped_by = 0, error
            if isinstance(error, Interrupted):
                self.errors[index] = error.__cause__ or error
                self.interrupted.add(index)
        elif isinstance(error, TransportUnavailable) and not self.destination.is_transactional:
            self.deadline, self.outages[index] = 0, error
        else:
            self.errors[index] = error

    def send_each(self, send: Callable[[int, Envelope], object]) -> None:
        """One at a time. An empty context keeps one send's language, time zone and variables from the next."""
        for index, envelope in enumerate(self.claim.envelopes):
            if self.blocked_keys and self.is_blocked(envelope):
                continue
            if not self.begin((index,)):
                break
            try:
                Context().run(send, index, envelope)
            except BaseException as error:  # A transport's sys.exit() is a failed attempt too.
                self.record(index, error)
            else:
                self.record(index, None)
            self.in_flight = None
            if self.errors and self.on_error and self.deadline:
                self.on_error(self)

    def split_finished(self) -> "Batch":
        """Move the rows that have an outcome to a batch of their own, which can be settled now."""
        with self._lock:
            return self._split({*self.delivered, *self.errors})

    def split_unsent(self, rows: set[int]) -> "Batch":
        """Before the first send, move these rows to a batch whose settling releases them."""
        with self._lock:
            return self._split(rows)

    def split_from_slow_send(self, seconds: float) -> "Batch | None":
        """Once the batch is past its deadline and a send has run this long, move all other rows out."""
        with self._lock:
            now, flight = time.monotonic(), self.in_flight
            if flight is None or now < self.deadline or now - flight[0] < seconds:
                return None
            others = set(range(len(self.claim.ids))).difference(flight[1], self.searched, self.excluded, self.outages)
            return self._split(others) if others else None

    def _split(self, rows: set[int]) -> "Batch":
        part = Batch(self.claim, self.destination, self.valid_until, deadline=0, commits=self.commits)
        part.interrupted = self.interrupted & rows
        part.excluded = frozenset(range(len(self.claim.ids))) - rows
        part.delivered = [index for index in self.delivered if index in rows]
        part.errors = {index: self.errors.pop(index) for index in list(self.errors) if index in rows}
        # The send under way may append to this list at any moment, and its rows come last.
        del self.delivered[: len(part.delivered)]
        self.excluded |= rows
        return part

    def fail_if_it_crashed_alone(self) -> bool:
        if self.claim.abandoned >= RAN_ALONE:
            self.errors[0] = MessageAbandoned(
                "The dispatcher died again and again while it held this message, the last time while it ran nothing"
                " else. Look for a crash or an out-of-memory kill in its handler or transport, then retry."
            )
        return bool(self.errors)

    def settle(self, store: Store) -> None:
        ids, delivered = self.claim.ids, list(self.delivered)
        failures = {
            ids[index]: failure_of(self.destination, self.claim.envelopes[index], error)
            for index, error in list(self.errors.items())
        }
        write = partial(settle, store, self.own_claim, [ids[index] for index in delivered])
        self.settlement = store.write_text(
            lambda storable: write(
                {row_id: failure._replace(error=storable(failure.error)) for row_id, failure in failures.items()},
                [ids[index] for index in self.interrupted],
                keep=self.destination.policy.retention_seconds != 0,
                suspects=[ids[index] for index in self.suspects],
            )
        )
        if self.commits:
            # A handler's row is delivered by its own commit, and may have been pruned or replayed since.
            self.settlement.delivered = len(delivered) + len(self.settlement.committed)

    def report(self, alias: str) -> None:
        """Log and signal what was settled."""
        envelopes, settlement = self.claim.envelopes, self.settlement
        delivered = self.delivered + [self.claim.ids.index(row_id) for row_id in sorted(settlement.committed)]
        if settlement.delivered and compat.has_receivers(signals.message_delivered):
            for index in delivered:
                signals.message_delivered.send_robust(Envelope, envelope=envelopes[index], using=alias)
        for index, error in self.failures.items():
            failure = settlement.failures.get(self.claim.ids[index])
            log_failure(
                envelopes[index], error, failure, alias, self.destination.settings.secrets, committed=index in delivered
            )
            if failure and failure.is_charged:
                signal = signals.message_failed if failure.retry_in is None else signals.message_retried
                signal.send_robust(Envelope, envelope=envelopes[index], using=alias, error=error)
