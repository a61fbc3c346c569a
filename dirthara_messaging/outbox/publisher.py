"""The calls that publish a message to its route's destination."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from itertools import repeat

from ..codec.keys import Key
from ..conf import DestinationSettings
from ..conf.problems import suggest
from ..exceptions import ConfigurationError, InvalidOption, dotted
from ..registry import get_catalog
from . import options
from .writer import Writer


def publish(
    message: object,
    *,
    delay: timedelta | float | None = None,
    at: datetime | None = None,
    key: Key | None = None,
    dedup_key: Key | None = None,
    replace_key: Key | None = None,
    max_delay: timedelta | float | None = None,
    headers: Mapping[str, str] | None = None,
    using: str | None = None,
) -> str:
    """Store the message for its route's destination, in the open transaction. Return its id."""
    catalog = get_catalog()
    destination = outbox_destination(catalog.route_of(message), type(message))
    writer = Writer(catalog, delay, at, key, headers, using)
    if replace_key is not None or max_delay is not None:
        return writer.replace(message, destination, *options.replacing(replace_key, max_delay, dedup_key))
    if dedup_key is not None:
        return writer.write_once(message, destination, dedup_key)
    return writer.write(message, (destination,))


def publish_many(
    messages: Iterable[object],
    *,
    delay: timedelta | float | None = None,
    at: datetime | None = None,
    key: Key | None = None,
    headers: Mapping[str, str] | None = None,
    using: str | None = None,
) -> None:
    """Store every message or none, in order and in bounded memory. The options apply to each."""
    if not isinstance(messages, Iterable):
        raise InvalidOption("publish_many() takes an iterable of messages. For one, use publish().")
    catalog = get_catalog()
    writer = Writer(catalog, delay, at, key, headers, using)
    writer.write_many(
        zip(messages, repeat(writer.key)),
        lambda message: [outbox_destination(catalog.route_of(message), type(message))],
    )


class OutboxPublisher:
    """The MessagePublisher that stores each message for one destination."""

    def __init__(self, destination: str) -> None:
        self.destination = destination

    def publish(self, message: object) -> None:
        catalog = get_catalog()
        destination = catalog.destinations.get(self.destination)
        if destination is None or destination.publisher:
            known = [name for name, each in catalog.destinations.items() if not each.publisher]
            raise ConfigurationError(
                f'"{self.destination}" is no destination with a TRANSPORT. {suggest(self.destination, known)}'
            )
        Writer(catalog).write(message, [destination])


def outbox_destination(route: DestinationSettings, cls: type) -> DestinationSettings:
    if route.publisher:
        raise ConfigurationError(
            f'{dotted(cls)} is routed to "{route.name}", a PUBLISHER, which has no outbox.'
            " Use dirthara_messaging.publish(), or give the destination a TRANSPORT."
        )
    return route
