"""The whole map: each message, event, command and query, with its handlers, destinations and idempotency."""

from dataclasses import dataclass, field

from ..conf import DestinationSettings
from ..conf.parse import OTHER_EVENTS, label
from ..exceptions import dotted
from ..registry import Catalog, Handler, get_catalog
from ..registry.handlers import QUERY, handlers_of
from ..schema import LOCAL
from .commands import command_plans


@dataclass
class Receiver:
    destination: str
    transport: str | None
    publisher: str | None
    handlers: list[str]
    # By handler, the options that it sets.
    options: dict[str, dict[str, object]] = field(default_factory=dict)


@dataclass
class Published:
    """A message or an event."""

    type: str
    name: str | None = None
    version: int | None = None
    key: str | None = None
    sources: list[str] = field(default_factory=list)
    destinations: list[Receiver] = field(default_factory=list)


@dataclass
class Command:
    type: str
    handler: str
    database: str
    idempotency: str
    key_fields: list[str]


@dataclass
class Query:
    type: str
    handler: str


@dataclass
class RouteMap:
    commands: list[Command]
    queries: list[Query]
    messages: list[Published]
    events: list[Published]
    idempotency_store: str


def read_map() -> RouteMap:
    catalog = get_catalog()
    commands = []
    for cls, (handler, using, once) in command_plans().items():
        fields = list(once.strategy.marked) if once else []
        strategy = "fields" if fields else "method" if once else "none"
        commands.append(Command(dotted(cls), handler.place, using, strategy, fields))
    queries = [Query(dotted(cls), each.handler.place) for cls, each in handlers_of(QUERY).items()]

    handled = [cls for handlers in catalog.handlers.values() for cls in handlers]
    inbound = [kind.cls for kinds in catalog.inbound.values() for kind in kinds.values()]
    messages, events = [], []
    for cls in sorted({*catalog.routes, *catalog.events, *handled, *inbound}, key=dotted):
        if cls in catalog.routes:
            messages.append(_published(catalog, cls, [catalog.routes[cls]]))
        elif cls in catalog.events or catalog.projections_of(cls):
            events.append(_published(catalog, cls, catalog.receivers_of_event(cls)))
        else:
            messages.append(_published(catalog, cls, []))
    if (others := catalog.settings.events.get(OTHER_EVENTS)) and others.to:
        receivers = [_receiver(catalog, object, catalog.destinations[name]) for name in others.to]
        events.append(Published(OTHER_EVENTS, destinations=receivers))
    return RouteMap(
        sorted(commands, key=lambda each: each.type),
        sorted(queries, key=lambda each: each.type),
        messages,
        events,
        label(catalog.settings.idempotency.store),
    )


def _published(catalog: Catalog, cls: type, destinations: list[DestinationSettings]) -> Published:
    entry = Published(dotted(cls))
    if kind := catalog.types.get(cls):
        entry.name, entry.version, entry.key = kind.name, kind.version, kind.key_field
    entry.sources = [name for name, kinds in catalog.inbound.items() if kind in kinds.values()]
    if entry.sources:
        # What comes in goes to the local handler and the projections, whatever the routes say.
        local = [catalog.destinations[LOCAL]] if cls in catalog.handlers[LOCAL] else []
        destinations = [*destinations, *local, *catalog.projections_of(cls)]
    entry.destinations = [_receiver(catalog, cls, each) for each in {each.name: each for each in destinations}.values()]
    return entry


def _receiver(catalog: Catalog, cls: type, destination: DestinationSettings) -> Receiver:
    handlers = catalog.handlers_at(destination.name).get(cls, [])
    return Receiver(
        destination.name,
        label(destination.transport) if destination.transport else None,
        label(destination.publisher) if destination.publisher else None,
        [handler.place for handler in handlers],
        {handler.place: options for handler in handlers if (options := _options(handler))},
    )


def _options(handler: Handler) -> dict[str, object]:
    options = handler.options
    shown = {
        "takes_list": handler.takes_list or None,
        "batch_size": options.batch_size,
        "atomic": None if options.atomic else False,
        "retry_schedule": None if options.retry_schedule is None else list(options.retry_schedule),
        "on_failed": options.on_failed and options.on_failed.place,
    }
    return {name: value for name, value in shown.items() if value is not None}
