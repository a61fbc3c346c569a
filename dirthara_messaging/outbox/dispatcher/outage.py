"""One destination's outage: when to probe, with which row, and whether a row is itself the cause."""

import logging
import random
import threading
import time

from ...text import describe
from ..batch import Batch

logger = logging.getLogger("dirthara_messaging")

# With the poll that starts it, a probe comes within 30 seconds.
MAX_PAUSE_SECONDS = 25
_MOST_ROWS_REMEMBERED = 2_000


class Outage:
    def __init__(self, label: str) -> None:
        self.label = label
        self.since: float | None = None
        self.error = ""
        # Whether the table may say "down". At first it may, from a dispatcher that has since ended.
        self.may_be_recorded = True
        # Held by the one worker that is probing.
        self.probing = threading.Lock()
        # Probes take the other rows first, so that one row cannot keep the destination down.
        self.tried: frozenset[int] = frozenset()
        self._drew: set[int] = set()
        # Rows that drew an outage which then ended because another row went through.
        self._doubted: set[int] = set()
        self._failed_probes = 0
        self._next_probe = 0.0
        self._told_to_wait = False
        self._lock = threading.Lock()

    @property
    def probe_is_due(self) -> bool:
        return time.monotonic() >= self._next_probe

    @property
    def is_paused(self) -> bool:
        # While one row alone has drawn the outage, that row may be all that is wrong: try any other at once.
        rests_on_one_row = len(self._drew) == 1 and not self._told_to_wait
        return self.since is not None and not self.probe_is_due and not rests_on_one_row

    def judge(self, batch: Batch) -> None:
        """Learn from a batch, and turn the outage of a row that is its own cause into a failed attempt."""
        if not batch.outages and self.since is None and not self._doubted:
            return
        ids = batch.claim.ids
        with self._lock:
            if self.since is None and len(batch.outages) == 1:
                ((index, error),) = batch.outages.items()
                if ids[index] in self._doubted and error.retry_after is None:
                    batch.errors[index] = batch.outages.pop(index)
            answered = {ids[index] for index in (*batch.delivered, *batch.errors)}
            if batch.outages:
                self._begin_or_go_on(batch)
            # A batch from before the outage proves nothing about it.
            elif answered and self.since is not None and batch.claim.leased_at > self.since:
                logger.warning("%s is back after %.1f s.", self.label, time.monotonic() - self.since)
                self._doubted = self._drew | (self._doubted if len(self._doubted) < _MOST_ROWS_REMEMBERED else set())
                self.since, self._failed_probes, self._drew, self.tried = None, 0, set(), frozenset()
            self._doubted -= answered

    def _begin_or_go_on(self, batch: Batch) -> None:
        error = next(iter(batch.outages.values()))
        self.error = describe(error, batch.destination.secrets)
        if self.since is None:
            self.since = time.monotonic()
            summary = self.error.partition("\n")[0]
            logger.error("%s is down: %s", self.label, summary, extra={"destination": batch.destination.name})
        rows = {batch.claim.ids[index] for index in batch.outages}
        self.tried = frozenset(rows | self.tried if len(self.tried) < _MOST_ROWS_REMEMBERED else rows)
        if len(self._drew) < _MOST_ROWS_REMEMBERED:
            self._drew |= rows
        self._told_to_wait = error.retry_after is not None
        pause = error.retry_after or 2 ** min(self._failed_probes, 6) * random.uniform(0.4, 0.5)
        self._next_probe = time.monotonic() + min(max(pause, 0.1), MAX_PAUSE_SECONDS)
        self._failed_probes += 1
