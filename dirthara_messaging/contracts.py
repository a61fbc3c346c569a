"""What application code depends on."""

from typing import Protocol, runtime_checkable


@runtime_checkable
class MessagePublisher(Protocol):
    def publish(self, message: object) -> None:
        """Take responsibility for the message, or raise."""


@runtime_checkable
class MessageRouter(Protocol):
    def route(self, message_type: type, publisher: MessagePublisher) -> None:
        """Hand every message of exactly this class to the publisher."""
