"""Events: one row for each destination and projection that takes them."""

from collections.abc import Mapping

from .codec.keys import Key
from .exceptions import InvalidMessageType, dotted
from .outbox.publisher import Writer
from .registry import get_catalog
from .registry.handlers import SENT_WITH, handlers_of


class EventBus:
    def dispatch(
        self,
        event: object,
        *,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
        using: str | None = None,
    ) -> None:
        """Store the event in the open transaction. One that nobody takes is kept as a delivered row."""
        catalog, cls = get_catalog(), type(event)
        if isinstance(event, type):
            raise InvalidMessageType(f"{dotted(event)} is a class. Dispatch an instance of it.")
        if cls in catalog.routes:
            raise InvalidMessageType(
                f'{dotted(cls)} is a message in "ROUTES", whose route an event would miss.'
                ' Send it with publish(), or move it to "EVENTS".'
            )
        for kind, call in SENT_WITH.items():
            if cls in handlers_of(kind) and not catalog.is_event(cls):
                raise InvalidMessageType(f"{dotted(cls)} is a {kind}, whose handler would not run. Use {call}.")
        Writer(catalog, key=key, headers=headers, using=using).write(event, catalog.receivers_of_event(cls))


event_bus = EventBus()
