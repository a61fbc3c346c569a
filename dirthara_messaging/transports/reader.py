"""What outbox_consume asks of a source's transport."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from .wire import CloudEvent, Received, from_cloudevent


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


def as_text(value: object) -> str:
    """A broker's header or key, which may be any bytes."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
