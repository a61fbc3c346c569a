"""Find the row that kills dispatchers, and blame no other.

A crash points at a row only if nothing else ran. So a row that was abandoned again and again gets the process to
itself for a few seconds. If it takes longer, the other work goes on beside it, and a crash then proves nothing.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..destinations.batch import Batch
from ..store.pool import Pool
from ..store.settle import mark_alone

# A row's trials begin once this many dispatchers have died holding it.
CRASHES_BEFORE_TRIAL = 4
# Each further crash doubles it, for a row that needs longer to do its harm.
FIRST_TRIAL_SECONDS = 2.0


@dataclass(eq=False)
class _Trial:
    batch: Batch
    pool: Pool
    until: float = float("inf")

    def mark(self, is_alone: bool) -> None:
        with self.pool.borrow() as store:
            mark_alone(store, self.batch.claim, is_alone)


class Trials:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sending: list[Batch] = []
        self._trial: _Trial | None = None

    def wait(self) -> None:
        """Before a claim: let a trial end, or have its time."""
        with self._changed:
            while (trial := self._trial) and (left := trial.until - time.monotonic()) > 0:
                self._changed.wait(min(left, FIRST_TRIAL_SECONDS))
        if trial:
            trial.mark(is_alone=False)
            self._end(trial)

    @contextmanager
    def sending(self, batch: Batch, pool: Pool) -> Iterator[None]:
        """Around each batch's sends. One that was claimed just before a trial began sends nothing."""
        trial = None
        with self._changed:
            self._sending.append(batch)
            if self._trial:
                batch.deadline = 0
            elif batch.claim.abandoned >= CRASHES_BEFORE_TRIAL:
                trial = self._trial = _Trial(batch, pool)
        try:
            if trial:
                self._clear_the_way(trial)
            yield
        finally:
            with self._changed:
                self._sending.remove(batch)
                if self._trial:
                    self._end(trial)

    def _clear_the_way(self, trial: _Trial) -> None:
        batch = trial.batch
        crashes = batch.claim.abandoned - CRASHES_BEFORE_TRIAL
        seconds = min(FIRST_TRIAL_SECONDS * 2**crashes, batch.destination.policy.send_timeout)
        with self._changed:
            for other in self._sending:
                if other is not batch:
                    other.deadline = 0
            is_alone = self._changed.wait_for(lambda: len(self._sending) == 1, seconds)
        if is_alone:
            trial.mark(is_alone=True)
            trial.until = time.monotonic() + seconds
        else:
            self._end(trial)

    def _end(self, trial: _Trial | None) -> None:
        with self._changed:
            if self._trial is trial:
                self._trial = None
            self._changed.notify_all()
