"""The router that the settings describe."""

from typing import Any

from .conf import DestinationSettings, Problems, from_settings
from .conf.problems import Mistake
from .contracts import MessagePublisher
from .exceptions import RouteNotFound
from .outbox import OutboxPublisher
from .outbox.recording import recorders
from .registry import get_catalog, resolve
from .registry.event_loop import finish
from .routing import RoutingMessagePublisher


class _SettingsRouter(RoutingMessagePublisher):
    def _unrouted(self, message: object) -> RouteNotFound:
        return get_catalog().unrouted(message)


class _DirectPublisher:
    """A PUBLISHER destination, which fake_messages() can stand in for."""

    def __init__(self, publisher: Any) -> None:
        self._publisher = publisher

    def publish(self, message: object) -> None:
        if recorders:
            recorders[-1].record(message)
        else:
            finish(self._publisher.publish(message))


def publisher_for(destination: DestinationSettings, problems: Problems) -> MessagePublisher:
    if destination.publisher is None:
        return OutboxPublisher(destination.name)
    place = ("DESTINATIONS", destination.name, "PUBLISHER")
    target = resolve(destination.publisher, place, problems)
    try:
        publisher = target(**destination.options) if isinstance(target, type) else target
    except TypeError as error:
        problems.add(Mistake.BAD_TRANSPORT, place, f'cannot be built from its "OPTIONS": {error}.')
        publisher = None
    if publisher is not None and not isinstance(publisher, MessagePublisher):
        problems.add(Mistake.BAD_TRANSPORT, place, "must name a class or an object with a publish(message) method.")
    return _DirectPublisher(publisher)


@from_settings
def get_publisher() -> RoutingMessagePublisher:
    """The router built from DIRTHARA_MESSAGING["ROUTES"], for injection."""
    routes, problems, router = get_catalog().routes, Problems(), _SettingsRouter()
    destinations = {destination.name: destination for destination in routes.values()}
    publishers = {name: publisher_for(destination, problems) for name, destination in destinations.items()}
    problems.raise_any()
    for cls, destination in routes.items():
        router.route(cls, publishers[destination.name])
    return router


def publish(message: object) -> None:
    """Hand the message to the one destination that its exact class is routed to."""
    get_publisher().publish(message)
