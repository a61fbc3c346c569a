"""A source's own rows: inbound messages that were ignored or malformed. Delivering one reads it again."""

from collections.abc import Sequence

from ..envelope import Envelope
from ..inbox.storing import read_again
from ..schema import SOURCE_PREFIX
from ..store import Store
from ..store.due import Scope
from .handling import Handling
from .local import LocalDestination


class SourceDestination(LocalDestination):
    @property
    def can_deliver(self) -> bool:
        return True

    def scope(self) -> Scope:
        return Scope(self.name)

    def handling_of(self, envelope: Envelope) -> Handling:
        return Handling(self.policy.retry_schedule)

    def handle(self, store: Store, envelopes: Sequence[Envelope]) -> None:
        (envelope,) = envelopes
        source = self.catalog.settings.sources[self.name.removeprefix(SOURCE_PREFIX)]
        read_again(self.catalog, source, store, envelope)
