"""Record messages instead of storing them. Importing this needs no Django."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

_T = TypeVar("_T")


class FakeMessagePublisher:
    """A MessagePublisher that keeps what it is given, in order. Types match by exact class."""

    def __init__(self) -> None:
        self.published: list[Any] = []

    def publish(self, message: object) -> None:
        self.published.append(message)

    def published_of(self, message_type: type[_T]) -> list[_T]:
        return [message for message in self.published if type(message) is message_type]

    def has_published(self, message_type: type) -> bool:
        return bool(self.published_of(message_type))


@contextmanager
def fake_messages() -> Iterator[FakeMessagePublisher]:
    """Record every way of publishing. Routes, encoding and the transaction are still checked."""
    from ..outbox.publisher import recorders

    fake = FakeMessagePublisher()
    recorders.append(fake.publish)
    try:
        yield fake
    finally:
        recorders.remove(fake.publish)
