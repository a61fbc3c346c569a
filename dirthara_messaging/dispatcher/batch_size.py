"""How many rows a worker claims next: about half a second's work, so that other workers get their share."""

from dataclasses import dataclass

from ..conf import Policy

WORK_SECONDS = 0.5


@dataclass
class ListSize:
    """How many rows a batch handler takes, while a destination's claims have rows for one. Its workers share this."""

    rows: int = 0


class BatchSize:
    def __init__(self, policy: Policy, *, pipelined: bool, lists: ListSize | None = None) -> None:
        self.lists = lists or ListSize()
        self._most = policy.batch_size
        self._shared = policy.concurrency > 1
        self._pipelined = pipelined
        self._round_trip = float("inf")
        # How many rows are about half a second's work.
        self.by_time = 1

    @property
    def limit(self) -> int:
        """Whole lists. A batch handler may take as long for one row as for many, so time must not shorten them."""
        size = self.lists.rows
        return max(1, self.by_time // size) * size if size else self.by_time

    @property
    def budget(self) -> float:
        # A distant broker takes as long for one row as for many, so time alone would never let the batch grow.
        distant = self._pipelined and self._round_trip != float("inf")
        return max(WORK_SECONDS, 2 * self._round_trip) if distant else WORK_SECONDS

    def observe(self, rows: int, seconds: float) -> None:
        self._round_trip = min(self._round_trip, seconds)
        affordable = rows * self.budget / max(seconds, 1e-6)
        # Slow growth leaves the first rows of a burst to the other workers.
        grown = max(self.by_time, rows * (2 if self._shared else 32))
        self.by_time = max(1, int(min(affordable, grown, self._most)))

    def rest(self) -> None:
        if self._shared:
            self.by_time = 1
