"""What outbox_consume asks of a source's transport."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from .wire import CloudEvent, Received, from_cloudevent

# A batch ends with the message that takes it to this size, so that neither memory nor a transaction grows with it.
BATCH_BYTES = 4_000_000
# The header of a record that has no value at all, which on Kafka means "forget this key".
TOMBSTONE = "kafka-tombstone"
# A broker does not tell sizes ahead, so this many large messages can come before a batch knows that it is full.
_MOST_AT_ONCE = 50


class Reader(ABC):
    """Built as `Reader(**OPTIONS)`. Check the options in __init__, and connect on first use.

    Any method that talks to the broker may raise TransportUnavailable. The reader is then closed and built anew.
    """

    # Whether receive() may be called for the next batch while one still awaits its acknowledge().
    reads_ahead = False

    @abstractmethod
    def receive(self, limit: int, wait: float) -> Sequence[Received]:
        """Up to `limit` messages in the broker's order, waiting up to `wait` seconds for the first.

        Whatever was received and never acknowledged, also by a consumer that died, comes first.
        Large messages should end a batch early, as ReceivedBatch does.
        """

    @abstractmethod
    def acknowledge(self) -> None:
        """Tell the broker that the oldest batch which this reader has not yet acknowledged is committed."""

    def is_drained(self) -> bool:
        """Asked by --once after an empty receive(): whether that means that nothing is waiting."""
        return True

    def parse(self, message: Received) -> CloudEvent:
        """Override this to read another format. It must not need the broker. Any exception makes a failed row."""
        return from_cloudevent(message)

    def close(self) -> None:  # noqa: B027
        """Release connections."""


class ReceivedBatch:
    """Collects the messages of one receive(), up to `limit` of them or about BATCH_BYTES."""

    def __init__(self, limit: int) -> None:
        self.messages: list[Received] = []
        self._limit = limit
        self._bytes = self._largest = 0

    def add(self, message: Received) -> None:
        size = len(message.body) + len(message.key or "")
        if headers := message.headers:
            size += sum(map(len, headers)) + sum(map(len, headers.values()))
        self.messages.append(message)
        self._bytes += size
        if size > self._largest:
            self._largest = size

    def room(self) -> int:
        """How many messages to ask the broker for next, judged by the sizes so far. 0 when the batch is full."""
        if not self.messages:
            return 1
        if self._bytes >= BATCH_BYTES:
            return 0
        fitting = (BATCH_BYTES - self._bytes) // (self._largest + 1) + 1
        return min(self._limit - len(self.messages), fitting, _MOST_AT_ONCE)


def as_text(value: object) -> str:
    """A broker's header or key, which may be any bytes."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
