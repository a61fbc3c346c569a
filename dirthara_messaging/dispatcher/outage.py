"""One destination's outage: when to probe, with which row, and whether a row is itself the cause."""

import logging
import random
import threading
import time

from ..destinations.batch import Batch
from ..exceptions import RetryLater, TransportUnavailable
from ..store import Store
from ..store.claim import Claim, Claimer
from ..store.probe import Place
from ..text import describe

logger = logging.getLogger("dirthara_messaging")

# With the poll that starts it, a probe comes within 30 seconds, unless the destination has asked for a longer wait.
MAX_PAUSE_SECONDS = 25
MAX_RETRY_AFTER_SECONDS = 3_600
# A few rows may be all that is wrong. So until this many were refused, a row that was not yet tried goes sooner.
FEW_ROWS = 30
_QUICK_PAUSE_SECONDS = 2
_MOST_ROWS_REMEMBERED = 2_000
_PLACES = (Place.NEWEST, Place.ANY, Place.ANY, Place.OLDEST)


class Outage:
    def __init__(self, label: str, *, once: bool = False) -> None:
        self.label = label
        self.since: float | None = None
        self.error = ""
        # Whether the table may say "down". At first it may, from a dispatcher that has since ended.
        self.may_be_recorded = True
        # Held by the one worker that is probing.
        self.probing = threading.Lock()
        # A run with --once ends at the first pause. Without a second probe, bad rows at both ends would stop each run.
        self._probes_without_pause = 2 if once else 1
        self._suspects = _Suspects()
        # Row id -> lane, of the rows refused in this outage, and of those refused since the probes last came round.
        self._tried: dict[int, int | None] = {}
        self._tried_this_round: dict[int, int | None] = {}
        self._refusals = self._refusals_of_new_rows = 0
        # It outlasts the outage, so the next one is first probed where good rows were last found.
        self._place = 0
        # On the monotonic clock: when any row may be tried, when an untried row may, and the wait that was asked for.
        self._next_probe = self._next_quick_probe = self._asked_to_wait_until = 0.0
        self._lock = threading.Lock()

    @property
    def is_paused(self) -> bool:
        return self.since is not None and time.monotonic() < max(self._next_quick_probe, self._asked_to_wait_until)

    def claim_probe(self, claimer: Claimer, store: Store) -> Claim | None:
        """One row, and if possible one that has not been refused, so that no rows can keep the destination down."""
        with self._lock:
            tried, this_round = dict(self._tried), dict(self._tried_this_round)
            place = _PLACES[self._place % len(_PLACES)] if tried else Place.OLDEST
        for avoid in (tried, this_round, {}):
            claim = claimer.probe(store, place, avoid)
            if claim or claimer.only_held_rows or time.monotonic() < self._next_probe:
                break
        if not avoid:
            with self._lock:
                self._tried_this_round = {}
        return claim

    def judge(self, batch: Batch) -> None:
        """Learn from a batch, and turn the outage of a row that is its own cause into a failed attempt."""
        if not batch.outages and self.since is None and not self._suspects:
            return
        with self._lock:
            # A batch from before the outage proves nothing about it.
            is_probe = self.since is not None and batch.claim.leased_at > self.since
            if is_probe and not batch.outages and (batch.delivered or batch.errors):
                self._end()
            if self.since is None:
                self._suspects.charge(batch)
            if batch.outages:
                self._begin_or_go_on(batch, is_probe=is_probe)

    def _end(self) -> None:
        logger.warning("%s is back after %.1f s.", self.label, time.monotonic() - (self.since or 0))
        self.since, self._tried, self._tried_this_round = None, {}, {}
        self._refusals = self._refusals_of_new_rows = 0

    def _begin_or_go_on(self, batch: Batch, *, is_probe: bool) -> None:
        now, errors = time.monotonic(), list(batch.outages.values())
        self.error = describe(errors[0], batch.destination.settings.secrets)
        if self.since is None:
            self.since = now
            summary = self.error.partition("\n")[0]
            logger.error("%s is down: %s", self.label, summary, extra={"destination": batch.destination.name})
        elif is_probe and self._tried:
            self._place += 1
        waits = [wait for error in errors if (wait := _asked_wait(error)) is not None]
        # A rate limit refuses whichever row comes next. That row is in doubt only if it is refused after the wait too.
        self._note_refused(batch.claim, list(batch.outages) if is_probe or not waits else [])
        pause = min(2 ** min(self._refusals, 6) * random.uniform(0.4, 0.5), MAX_PAUSE_SECONDS)
        self._refusals += 1
        if any(waits):
            self._asked_to_wait_until = max(self._asked_to_wait_until, now + max(*waits, 0.1))
            pause = 0
        self._next_probe = now + pause
        if self._refusals_of_new_rows <= self._probes_without_pause and not waits:
            pause = 0
        elif self._refusals_of_new_rows <= FEW_ROWS:
            pause = min(pause, _QUICK_PAUSE_SECONDS)
        self._next_quick_probe = now + pause

    def _note_refused(self, claim: Claim, indexes: list[int]) -> None:
        rows = {claim.ids[index]: claim.lanes[claim.ids[index]] for index in indexes}
        self._suspects.note_refused(set(rows))
        self._refusals_of_new_rows += not rows.keys() <= self._tried.keys()
        if len(self._tried) > _MOST_ROWS_REMEMBERED:
            self._tried, self._tried_this_round = {}, {}
        self._tried |= rows
        self._tried_this_round |= rows


class _Suspects:
    """A row is the cause of its own outage if it is refused, then another row is delivered, and it is refused again.

    The destination may instead have gone down twice. So each delivered row is evidence against only one other.
    """

    def __init__(self) -> None:
        # Rows that were refused since the last delivery, and those that were last refused before it.
        self._refused: set[int] = set()
        self._doubted: set[int] = set()
        self._evidence = 0

    def __bool__(self) -> bool:
        return bool(self._refused or self._doubted)

    def note_refused(self, ids: set[int]) -> None:
        """An outage has begun or goes on, so earlier deliveries no longer show that the destination is up."""
        self._evidence = 0
        if len(self._refused) < _MOST_ROWS_REMEMBERED:
            self._refused |= ids

    def charge(self, batch: Batch) -> None:
        """Move the outages that are the rows' own to the batch's errors."""
        ids = batch.claim.ids
        if batch.delivered:
            self._evidence += len(batch.delivered)
            earlier = self._doubted if len(self._doubted) < _MOST_ROWS_REMEMBERED else set()
            self._doubted = (earlier | self._refused).difference(ids[index] for index in batch.delivered)
            self._refused = set()
        for index in _singled_out(batch):
            if self._evidence and ids[index] in self._doubted:
                self._evidence -= 1
                self._doubted.remove(ids[index])
                self._refused.add(ids[index])
                batch.errors[index] = _as_failed_attempt(batch.outages.pop(index))


def _singled_out(batch: Batch) -> list[int]:
    """The refused rows, but for a run of them that ends a batch: that is how a queue looks as it fills up."""
    refused = sorted(batch.outages)
    if len(refused) == 1 or not batch.delivered:
        return refused[:1]
    last_delivered = max(batch.delivered)
    return [index for index in refused if index < last_delivered]


def _asked_wait(error: TransportUnavailable) -> float | None:
    # In this order, max() also turns NaN into zero.
    return None if error.retry_after is None else min(max(0, error.retry_after), MAX_RETRY_AFTER_SECONDS)


def _as_failed_attempt(error: TransportUnavailable) -> Exception:
    """A wait that was asked for then holds back this row alone."""
    if not (wait := _asked_wait(error)):
        return error
    later = RetryLater(wait)
    later.__cause__ = error
    return later
