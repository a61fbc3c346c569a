"""Events: one row for each destination and projection that takes them."""

from collections.abc import Iterable, Mapping
from functools import partial

from .codec.keys import Key, key_text
from .conf import DestinationSettings
from .exceptions import InvalidMessageType, InvalidOption, dotted
from .outbox.writer import Writer
from .registry import Catalog, get_catalog
from .registry.handlers import SENT_WITH, handlers_of


class EventBus:
    def dispatch(
        self,
        event: object,
        *,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
        using: str | None = None,
    ) -> str:
        """Store the event in the open transaction, and return its id. One that nobody takes is kept as delivered."""
        catalog = get_catalog()
        receivers = _receivers(catalog, event)
        return Writer(catalog, key=key, headers=headers, using=using).write(event, receivers)

    def dispatch_many(
        self,
        events: Iterable[object],
        *,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
        using: str | None = None,
    ) -> None:
        """Store every event or none, in order and in bounded memory. The options apply to each."""
        if not isinstance(events, Iterable) or get_catalog().is_event(type(events)):
            raise InvalidOption("dispatch_many() takes an iterable of events. For one, use dispatch().")
        key = key_text(key, "key=")
        dispatch_with_keys(((event, key) for event in events), headers=headers, using=using)


def dispatch_with_keys(
    events: Iterable[tuple[object, str | None]], *, headers: Mapping[str, str] | None = None, using: str | None = None
) -> None:
    """As dispatch_many(), for events that each have a key of their own."""
    catalog = get_catalog()
    Writer(catalog, headers=headers, using=using).write_many(events, partial(_receivers, catalog))


def _receivers(catalog: Catalog, event: object) -> list[DestinationSettings]:
    cls = type(event)
    if isinstance(event, type):
        raise InvalidMessageType(f"{dotted(event)} is a class. Dispatch an instance of it.")
    if cls.__module__ == "builtins" and not catalog.is_event(cls):
        raise InvalidMessageType(
            f"An event is an instance of a class of your own, not of {cls.__name__}."
            " To dispatch several, give dispatch_many() a list of them."
        )
    if cls in catalog.routes:
        raise InvalidMessageType(
            f'{dotted(cls)} is a message in "ROUTES", whose route an event would miss.'
            ' Send it with publish(), or move it to "EVENTS".'
        )
    for kind, call in SENT_WITH.items():
        if cls in handlers_of(kind) and not catalog.is_event(cls):
            raise InvalidMessageType(f"{dotted(cls)} is a {kind}, whose handler would not run. Use {call}.")
    return catalog.receivers_of_event(cls)


event_bus = EventBus()
