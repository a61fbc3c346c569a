"""The settings and the handlers joined: every known class, its names and its receivers."""

from typing import Any

import msgspec

from ..codec import Codec, ValueCodec, field_names
from ..conf import DestinationSettings, Problems, Route, Settings, from_settings, get_settings
from ..conf.parse import OTHER_EVENTS, label
from ..conf.problems import Mistake, suggest
from ..exceptions import HandlerNotFound, InvalidMessageType, RouteNotFound, dotted
from ..routing import require_message_type
from ..schema import LOCAL, MAX_NAME_LENGTH, NO_RECEIVER, ON_FAILED_SUFFIX, SOURCE_PREFIX
from .callables import Handler
from .handlers import COMMAND, QUERY, SENT_WITH, handlers_by_destination, handlers_of
from .imports import resolve, resolve_function
from .types import MessageType, default_name


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.handlers = handlers_by_destination()
        self.codecs: dict[type, ValueCodec] = {}
        self.types: dict[type, MessageType] = {}
        self.by_name: dict[str, MessageType] = {}
        self.routes: dict[type, DestinationSettings] = {}
        self.events: dict[type, tuple[str, ...]] = {}
        # Source name -> the type name on the wire -> its class.
        self.inbound: dict[str, dict[str, MessageType]] = {}
        self.destinations = {
            name: DestinationSettings(name, settings.policy, transport=LOCAL)
            for name in [*self.handlers, *(SOURCE_PREFIX + source for source in settings.sources)]
        } | dict(settings.destinations)
        self.no_receiver = DestinationSettings(NO_RECEIVER, settings.policy, transport="none")
        self._projections = [name for name in self.handlers if name != LOCAL]
        # The destinations that share the @message_handlers.
        self.local_names = {name for name, each in self.destinations.items() if each.kind == LOCAL}

    def type_of(self, cls: type) -> MessageType:
        """A class that no setting lists gets the defaults."""
        if cls not in self.types:
            problems = Problems()
            self.add_type(require_message_type(cls), Route(), (), problems)
            if problems:
                raise InvalidMessageType(problems[0].text)
        return self.types[cls]

    def route_of(self, message: object) -> DestinationSettings:
        destination = self.routes.get(type(message))
        if destination is None:
            raise self.unrouted(message)
        return destination

    def unrouted(self, message: object) -> RouteNotFound:
        if isinstance(message, type):
            return RouteNotFound(f"{dotted(message)} is a class. Publish an instance of it.")
        cls = type(message)
        text = f'{dotted(cls)} has no route. Add it to DIRTHARA_MESSAGING["ROUTES"].'
        if cls in (list, tuple, set):
            text += " To publish several messages, use outbox.publish_many()."
        elif self.is_event(cls):
            text = f"{dotted(cls)} is an event, so it has no route. Send it with event_bus.dispatch()."
        elif base := next((base for base in cls.__mro__ if base in self.routes), None):
            text += f" The route of {dotted(base)} does not cover its subclasses."
        return RouteNotFound(text)

    def is_event(self, cls: type) -> bool:
        return cls in self.events or bool(self.projections_of(cls))

    def receivers_of_event(self, cls: type) -> list[DestinationSettings]:
        others = self.settings.events.get(OTHER_EVENTS, Route()).to
        listed = [self.destinations[name] for name in self.events.get(cls, others)]
        # "*" may name a local destination, which takes only what it has a handler for.
        listed = [each for each in listed if each.name not in self.local_names or cls in self.handlers[LOCAL]]
        return listed + self.projections_of(cls)

    def projections_of(self, cls: type) -> list[DestinationSettings]:
        return [self.destinations[name] for name in self._projections if cls in self.handlers[name]]

    def handlers_at(self, destination: str) -> dict[type, list[Handler]]:
        return self.handlers.get(LOCAL if destination in self.local_names else destination, {})

    def add_type(self, cls: type, route: Route, place: tuple[str, ...], problems: Problems) -> None:
        try:
            codec = Codec(cls, self.codecs)
        except InvalidMessageType as error:
            problems.add(Mistake.UNSTORABLE_TYPE, place, f"cannot carry a class: {error}")
            return
        upcast = resolve_function(route.upcast, (*place, "UPCAST"), problems)
        name = route.name or default_name(cls)
        new = MessageType(cls, name, codec, route.version, route.key, route.aliases, upcast)
        if route.key and route.key not in (fields := field_names(cls)):
            complaint = f'is "{route.key}", which is no field of {dotted(cls)}. {suggest(route.key, fields)}'
            problems.add(Mistake.KEY_IS_NO_FIELD, (*place, "KEY"), complaint)
        for name in new.names:
            if len(name) > MAX_NAME_LENGTH:
                problems.add(Mistake.BAD_VALUE, place, f'must give {dotted(cls)} a shorter "NAME".')
                return
            if (other := self.by_name.setdefault(name, new)).cls is not cls:
                complaint = f'gives {dotted(cls)} and {dotted(other.cls)} one name, "{name}". Give one a "NAME".'
                problems.add(Mistake.NAME_CLASH, place, complaint)
                return
        self.types[cls] = new


def build_catalog(settings: Settings, problems: Problems) -> Catalog:
    catalog = Catalog(settings)
    _add_codecs(catalog, problems)
    _add_routes(catalog, problems)
    for handlers in catalog.handlers.values():
        for cls, found in handlers.items():
            if cls not in catalog.types and not any(dotted(cls) in problem.text for problem in problems):
                catalog.add_type(cls, Route(), (), problems)
            if cls in catalog.types and any(each.options.on_failed for each in found):
                _check_on_failed_names(catalog.types[cls], problems)
    _add_sources(catalog, problems)
    return catalog


@from_settings
def get_catalog() -> Catalog:
    problems = Problems()
    catalog = build_catalog(get_settings(), problems)
    problems.raise_any()
    return catalog


def unhandled(kind: str, value: object) -> HandlerNotFound:
    """The error for a command or query without a handler."""
    if isinstance(value, type):
        return HandlerNotFound(f"{dotted(value)} is a class. Give {SENT_WITH[kind]} an instance of it.")
    cls, other = type(value), QUERY if kind == COMMAND else COMMAND
    if cls in handlers_of(other):
        return HandlerNotFound(f"{dotted(cls)} is a {other}, not a {kind}. Send it with {SENT_WITH[other]}.")
    if get_catalog().is_event(cls):
        return HandlerNotFound(f"{dotted(cls)} is an event, not a {kind}. Send it with event_bus.dispatch().")
    text = (
        f"{dotted(cls)} has no handler. Write a @{kind}_handler for it in the module `messaging` of an installed app."
    )
    if base := next((base for base in cls.__mro__ if base in handlers_of(kind)), None):
        text += f" The handler of {dotted(base)} does not cover its subclasses."
    return HandlerNotFound(text)


def _class(reference: Any, place: tuple[str, ...], problems: Problems) -> type | None:
    found = resolve(reference, place, problems)
    try:
        return None if found is None else require_message_type(found)
    except InvalidMessageType as error:
        problems.add(Mistake.BAD_PATH, place, f"must name a concrete class. {error}")
        return None


def _check_on_failed_names(kind: MessageType, problems: Problems) -> None:
    longest = MAX_NAME_LENGTH - len(ON_FAILED_SUFFIX)
    if max(map(len, kind.names)) > longest:
        complaint = f'must give {dotted(kind.cls)} a "NAME" of at most {longest} characters, since it has an on_failed.'
        problems.add(Mistake.BAD_VALUE, (), complaint)


def _add_codecs(catalog: Catalog, problems: Problems) -> None:
    for reference, entry in catalog.settings.codecs.items():
        place = ("CODECS", label(reference))
        cls = _class(reference, place, problems)
        pair = [resolve_function(entry.get(key), (*place, key.upper()), problems) for key in ValueCodec._fields]
        if cls and not isinstance(msgspec.inspect.type_info(cls), msgspec.inspect.CustomType):
            problems.add(Mistake.BAD_VALUE, place, "is stored field by field without a codec. Remove the entry.")
        elif cls and all(pair):
            catalog.codecs[cls] = ValueCodec(*pair)


def _add_routes(catalog: Catalog, problems: Problems) -> None:
    for setting, routes in (("ROUTES", catalog.settings.routes), ("EVENTS", catalog.settings.events)):
        for reference, route in routes.items():
            place = (setting, label(reference))
            if setting == "EVENTS" and reference == OTHER_EVENTS:
                continue
            if (cls := _class(reference, place, problems)) is None:
                continue
            if cls in catalog.routes or cls in catalog.events:
                complaint = 'is listed twice. A class has one entry, in "ROUTES" or in "EVENTS".'
                problems.add(Mistake.NAME_CLASH, place, complaint)
                continue
            destinations = [catalog.destinations[name] for name in route.to]
            if setting == "EVENTS":
                catalog.events[cls] = route.to
            elif destinations:
                catalog.routes[cls] = destinations[0]
            if not any(destination.publisher for destination in destinations):
                catalog.add_type(cls, route, place, problems)


def _add_sources(catalog: Catalog, problems: Problems) -> None:
    for source in catalog.settings.sources.values():
        allowed = catalog.inbound[source.name] = {}
        for wire_name, reference in source.types.items():
            place = ("SOURCES", source.name, "TYPES", wire_name)
            cls = _class(reference, place, problems)
            if cls and cls not in catalog.types:
                catalog.add_type(cls, Route(), place, problems)
            if cls in catalog.types:
                allowed[wire_name] = catalog.types[cls]
