"""A source's own rows: inbound messages that were ignored or malformed. Delivering one reads it again."""

from ..envelope import Envelope
from ..inbox.storing import read_again
from ..schema import SOURCE_PREFIX
from ..store import Store
from ..store.due import Scope
from .local import LocalDestination


class SourceDestination(LocalDestination):
    @property
    def can_deliver(self) -> bool:
        return True

    def scope(self) -> Scope:
        return Scope(self.name)

    def handle(self, store: Store, envelope: Envelope) -> None:
        source = self.catalog.settings.sources[self.name.removeprefix(SOURCE_PREFIX)]
        read_again(self.catalog, source, store, envelope)
