"""The transport `local`: rows go to this project's own handlers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..envelope import Envelope
from ..store import Store
from ..store.claim import Claim
from ..store.due import Scope
from ..store.on_failed import read_copy
from .base import Destination
from .batch import Batch
from .calls import HandlerCalls
from .handling import Handling, call_with_list, call_with_one, handlings_at, refuse_generator
from .lists import arrange, surplus
from .transactions import Transactions

UNKNOWN_NAME_REMEDY = "Deploy the code that handles them, list an old name in its class's ALIASES, or discard them."


class LocalDestination(Destination):
    is_dispatched = True
    is_transactional = True

    @cached_property
    def handlings(self) -> dict[str, Handling]:
        """By the name of the rows."""
        return handlings_at(self.catalog, self.name, self.policy)

    @cached_property
    def transactions(self) -> Transactions:
        return Transactions()

    @property
    def can_deliver(self) -> bool:
        return bool(self.catalog.handlers_at(self.name))

    def scope(self) -> Scope:
        """Names and versions that this process does not know are left to newer code."""
        return Scope.of_names(self.name, {name: each.version for name, each in self.handlings.items()})

    def on_failed_scope(self) -> Scope:
        """Only the rows that run an on_failed."""
        copies = {name: each.version for name, each in self.handlings.items() if each.is_on_failed}
        return Scope.of_names(self.name, copies)

    def handling_of(self, envelope: Envelope) -> Handling:
        return self.handlings[envelope.name]

    def retry_schedule(self, envelope: Envelope) -> Sequence[float]:
        return self.handling_of(envelope).retry_schedule

    def has_on_failed(self, envelope: Envelope) -> bool:
        return self.handling_of(envelope).has_on_failed

    def list_size(self, envelopes: Sequence[Envelope] | None = None) -> int:
        if envelopes is None or not self._longest_list:
            return self._longest_list
        return max(self.handling_of(each).list_size for each in envelopes)

    def surplus(self, claim: Claim, count: int) -> set[int]:
        return surplus(claim, list(map(self.handling_of, claim.envelopes)), count)

    @cached_property
    def _longest_list(self) -> int:
        return max((each.list_size for each in self.handlings.values()), default=0)

    @cached_property
    def _fewest_retries(self) -> int:
        return min((len(each.retry_schedule) for each in self.handlings.values()), default=0)

    def deliver(self, batch: Batch, store: Store) -> None:
        self.mark_last_attempts(batch.claim.envelopes)
        calls, handlings = HandlerCalls(self, batch, store), list(map(self.handling_of, batch.claim.envelopes))
        one_by_one = zip(handlings, zip(range(len(handlings))), strict=True)
        for handling, rows in arrange(batch.claim, handlings, batch.excluded) if self._longest_list else one_by_one:
            if not calls.run(handling, rows):
                break

    def handle(self, store: Store, envelopes: Sequence[Envelope]) -> None:
        """One call's rows, inside its transaction if it has one."""
        handling = self.handlings[envelopes[0].name]
        if handling.list_size:
            call_with_list(handling.handlers, list(map(self._decode, envelopes)), envelopes)
        elif handling.is_on_failed:
            (on_failed,) = handling.handlers
            refuse_generator(on_failed, on_failed.call(self._decode(envelopes[0]), *read_copy(envelopes[0])))
        else:
            call_with_one(handling.handlers, self._decode(envelopes[0]), envelopes[0])

    def _decode(self, envelope: Envelope) -> Any:
        return self.handlings[envelope.name].decode(envelope.version, envelope.payload)
