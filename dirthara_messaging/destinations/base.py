"""What the dispatcher, the checks and the operators' tools may ask of a destination."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from ..conf import DestinationSettings, Problems
from ..envelope import Envelope
from ..registry import Catalog
from ..store import Store
from ..store.claim import Claim
from ..store.due import Scope

if TYPE_CHECKING:
    from .batch import Batch


class Destination:
    """This class itself delivers nothing. It serves the transport `none`, and a PUBLISHER, which has no rows."""

    # Whether a dispatcher works on its rows.
    is_dispatched = False
    # Whether it runs handlers, usually in a transaction that also acknowledges their rows. It then needs a connection
    # of its own for the whole batch. It cannot have an outage, since all that it needs is that database.
    is_transactional = False

    def __init__(self, catalog: Catalog, settings: DestinationSettings) -> None:
        self.catalog = catalog
        self.settings = settings
        self.name = settings.name
        self.policy = settings.policy

    @property
    def can_deliver(self) -> bool:
        """Whether this process has the code that its rows need."""
        return self.is_dispatched

    @property
    def is_pipelined(self) -> bool:
        """Whether many rows take about as long as one."""
        return False

    def scope(self) -> Scope:
        """The rows that it takes."""
        return Scope(self.name)

    def retry_schedule(self, envelope: Envelope) -> Sequence[float]:
        return self.policy.retry_schedule

    def has_on_failed(self, envelope: Envelope) -> bool:
        return False

    def list_size(self, envelopes: Sequence[Envelope] | None = None) -> int:
        """The most rows that one call takes, of these or of any. Zero when each goes by itself."""
        return 0

    def surplus(self, claim: Claim, count: int) -> set[int]:
        """For a claim that took more than `count` rows only to fill lists: the indexes of those to give back."""
        return set()

    def mark_last_attempts(self, envelopes: list[Envelope]) -> None:
        fewest = self._fewest_retries
        for index, envelope in enumerate(envelopes):
            if envelope.attempt > fewest and envelope.attempt > len(self.retry_schedule(envelope)):
                envelopes[index] = replace(envelope, is_last_attempt=True)

    @cached_property
    def _fewest_retries(self) -> int:
        """Of any row. It spares most rows a look at their own schedule."""
        return len(self.policy.retry_schedule)

    def check(self, problems: Problems) -> None:
        """Add what is wrong with its settings."""

    def for_worker(self) -> Self:
        """Each thread delivers with a copy of its own, and closes it."""
        return type(self)(self.catalog, self.settings)

    def deliver(self, batch: "Batch", store: Store) -> None:
        """Record an outcome in the batch for each row that is tried. Only handlers may use `store`."""
        raise NotImplementedError

    def close(self) -> None:
        pass
