"""Choose a publisher by a message's exact class."""

import inspect

from .contracts import MessagePublisher
from .exceptions import DuplicateRoute, InvalidMessageType, RouteNotFound, dotted


def require_message_type(candidate: object) -> type:
    if not isinstance(candidate, type):
        raise InvalidMessageType(f"A message type is a class, not an instance of {dotted(type(candidate))}.")
    if inspect.isabstract(candidate) or getattr(candidate, "_is_protocol", False):
        raise InvalidMessageType(
            f"{dotted(candidate)} is abstract or a Protocol, so no message has exactly that class. "
            "Name each concrete class."
        )
    return candidate


class RoutingMessagePublisher:
    """A MessagePublisher and a MessageRouter. A subclass of a routed class is unrouted."""

    def __init__(self) -> None:
        self._routes: dict[type, MessagePublisher] = {}

    def route(self, message_type: type, publisher: MessagePublisher) -> None:
        if require_message_type(message_type) in self._routes:
            raise DuplicateRoute(f"{dotted(message_type)} already has a route. Remove one of the two.")
        self._routes[message_type] = publisher

    def publish(self, message: object) -> None:
        publisher = self._routes.get(type(message))
        if publisher is None:
            raise self._unrouted(message)
        publisher.publish(message)

    def _unrouted(self, message: object) -> RouteNotFound:
        return RouteNotFound(f"{dotted(type(message))} has no route. Give it one with route().")
