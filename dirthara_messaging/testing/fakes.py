"""Record messages instead of storing them. Importing this needs no Django."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Generic, Literal, TypeVar

from ..routing import require_message_type

_T = TypeVar("_T")


@dataclass
class PublishCall(Generic[_T]):
    """One message or event, with what its row would have had. Keys are text."""

    message: _T
    # None for a message that gets no row: one for a PUBLISHER, or one given to the fake itself.
    id: str | None = None
    delay: timedelta | None = None
    at: datetime | None = None
    key: str | None = None
    dedup_key: str | None = None
    replace_key: str | None = None
    max_delay: timedelta | None = None
    headers: dict[str, str] = field(default_factory=dict)
    tenant: str | None = None
    state: Literal["published", "cancelled", "replaced"] = "published"

    @property
    def type(self) -> type:
        return type(self.message)


class FakeMessagePublisher:
    """A MessagePublisher that keeps what it is given, in order. Types match by exact class."""

    def __init__(self) -> None:
        # Without the messages that were cancelled or replaced. `calls` has those too.
        self.published: list[Any] = []
        self.calls: list[PublishCall[Any]] = []

    def publish(self, message: object) -> None:
        self.record(message)

    def calls_of(self, message_type: type[_T]) -> list[PublishCall[_T]]:
        require_message_type(message_type)
        return [call for call in self.calls if call.type is message_type]

    def published_of(self, message_type: type[_T]) -> list[_T]:
        # Or `assert not fake.has_published(Job(1))` would always pass.
        require_message_type(message_type)
        return [message for message in self.published if type(message) is message_type]

    def has_published(self, message_type: type) -> bool:
        return bool(self.published_of(message_type))

    def record(self, message: object, **details: Any) -> None:
        """For the outbox, in place of writing a row."""
        call = PublishCall(message, **details)
        if call.replace_key is not None:
            self._take_back("replaced", {"type": call.type, "replace_key": call.replace_key, "tenant": call.tenant})
        self.calls.append(call)
        self.published.append(message)

    def cancel(self, **wanted: object) -> bool:
        """For outbox.cancel(). `wanted` has attributes of a PublishCall."""
        return self._take_back("cancelled", wanted)

    def _take_back(self, state: Literal["cancelled", "replaced"], wanted: dict[str, object]) -> bool:
        found = False
        # From the end, since a test may have cleared `published`. One object may be in it several times.
        position = len(self.published)
        for call in reversed(self.calls):
            if call.state != "published":
                continue
            is_listed = position > 0 and self.published[position - 1] is call.message
            position -= is_listed
            if all(getattr(call, name) == value for name, value in wanted.items()):
                call.state, found = state, True
                if is_listed:
                    del self.published[position]
        return found


@contextmanager
def fake_messages() -> Iterator[FakeMessagePublisher]:
    """Record every way of publishing. Routes, encoding and the transaction are still checked."""
    from ..outbox.recording import recorders

    fake = FakeMessagePublisher()
    recorders.append(fake)
    try:
        yield fake
    finally:
        recorders.remove(fake)
