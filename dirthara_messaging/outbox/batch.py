"""A claim on its way out: what became of each row, and what that costs it."""

import random
import time
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass, field

from .. import signals
from ..conf import Destination
from ..envelope import Envelope
from ..exceptions import MessageAbandoned, PermanentFailure, RetryLater, TransportUnavailable
from ..schema import MAX_SECONDS
from ..text import describe
from .failure_log import log_failure
from .store import Store
from .store.claim import Claim
from .store.settle import Failure, Settlement, is_acknowledged, settle

# A row fails once this many dispatchers died holding it: all but the first while it ran alone.
MAX_ABANDONED = 5


class StopBatch(Exception):
    """The row and those after it cannot be tried now, through no fault of theirs."""


class Interrupted(StopBatch):
    """The row's database connection was lost while its handler ran."""


@dataclass
class Batch:
    """Rows are known by their index in the claim."""

    claim: Claim
    destination: Destination
    # On the monotonic clock. No send starts after either: the lease may be gone, or others should get a share.
    valid_until: float = float("inf")
    deadline: float = float("inf")
    # When the send that is under way began, and its rows.
    in_flight: tuple[float, Sequence[int]] | None = None
    delivered: list[int] = field(default_factory=list)
    errors: dict[int, BaseException] = field(default_factory=dict)
    outages: dict[int, TransportUnavailable] = field(default_factory=dict)
    interrupted: dict[int, BaseException] = field(default_factory=dict)
    stopped_by: StopBatch | None = None
    overran: bool = False
    # The supervisor settles it, so the errors of its aborted connection are not the rows' own.
    taken_over: bool = False
    # Keys whose later rows must stay unsent.
    blocked_keys: set[str] = field(default_factory=set)
    settlement: Settlement = field(default_factory=Settlement)

    def begin(self, rows: Sequence[int]) -> bool:
        now = time.monotonic()
        if now >= self.valid_until or now >= self.deadline:
            return False
        self.in_flight = (now, rows)
        return True

    def record(self, index: int, error: BaseException) -> None:
        if self.taken_over:
            return
        if key := self.claim.envelopes[index].key:
            self.blocked_keys.add(key)
        if isinstance(error, StopBatch):
            self.deadline, self.stopped_by = 0, error
            if isinstance(error, Interrupted):
                self.interrupted[index] = error.__cause__ or error
        elif isinstance(error, TransportUnavailable) and not self.destination.is_local:
            self.deadline, self.outages[index] = 0, error
        else:
            self.errors[index] = error

    def send_each(self, send: Callable[[int, Envelope], object]) -> None:
        """One at a time. An empty context keeps one send's language, time zone and variables from the next."""
        for index, envelope in enumerate(self.claim.envelopes):
            if self.blocked_keys and envelope.key in self.blocked_keys:
                continue
            if not self.begin((index,)):
                break
            try:
                Context().run(send, index, envelope)
            except BaseException as error:  # A handler's sys.exit() is a failed attempt too.
                self.record(index, error)
            else:
                self.delivered.append(index)
        self.in_flight = None

    def is_decided(self, store: Store) -> bool:
        """Whether an abandoned row needs no send: its handler had committed, or it has had its chances."""
        if not self.claim.abandoned:
            return False
        if self.destination.is_local and is_acknowledged(store, self.claim.ids[0]):
            self.delivered.append(0)
        elif self.claim.abandoned >= MAX_ABANDONED:
            self.errors[0] = MessageAbandoned(
                f"{self.claim.abandoned} times the dispatcher died, or lost its database connection, while it held"
                " this message. Look for a crash or an out-of-memory kill in its handler or transport, then retry."
            )
        return bool(self.delivered or self.errors)

    def settle(self, store: Store) -> None:
        ids, secrets = self.claim.ids, self.destination.secrets
        self.settlement = settle(
            store,
            self.claim,
            [ids[index] for index in self.delivered],
            {
                ids[index]: Failure(describe(error, secrets), self._retry_in(index, error))
                for index, error in list(self.errors.items())
            },
            {ids[index]: describe(error) for index, error in list(self.interrupted.items())},
            keep=self.destination.policy.retention_seconds != 0,
        )

    def _retry_in(self, index: int, error: BaseException) -> float | None:
        attempt, schedule = self.claim.envelopes[index].attempt, self.destination.policy.retry_schedule
        if attempt > len(schedule) or isinstance(error, PermanentFailure | MessageAbandoned):
            return None
        if isinstance(error, RetryLater):
            return min(max(error.seconds, 0), MAX_SECONDS)
        # Never later than the schedule says, so that a test which advances by it finds the row due.
        return schedule[attempt - 1] * random.uniform(0.8, 1)

    def report(self, alias: str) -> None:
        """Log and signal what was settled."""
        envelopes, settlement = self.claim.envelopes, self.settlement
        if settlement.delivered and signals.message_delivered.receivers:
            for index in self.delivered:
                signals.message_delivered.send_robust(Envelope, envelope=envelopes[index], using=alias)
        for index, error in list(self.errors.items()):
            row_id = self.claim.ids[index]
            failure = settlement.failures.get(row_id)
            committed = row_id in settlement.committed
            log_failure(envelopes[index], error, failure, alias, self.destination.secrets, committed=committed)
            if failure:
                signal = signals.message_failed if failure.retry_in is None else signals.message_retried
                signal.send_robust(Envelope, envelope=envelopes[index], using=alias, error=error)
