"""What the dispatcher asks of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..envelope import Envelope


class Transport(ABC):
    """Built as `Transport(**OPTIONS)`, once for each worker, so it needs no locks.

    The system checks build one too: check the options in __init__, and connect on first use.
    """

    # The destination's SEND_TIMEOUT, set after __init__. The client's own deadlines belong inside it.
    send_timeout: float = 300

    # Whether send_batch sends nothing after an envelope that failed. Otherwise it gets one for each key.
    stops_at_first_failure = False

    @abstractmethod
    def send(self, envelope: Envelope) -> None:
        """Return only once the far side has the envelope.

        Any exception is a failed attempt. PermanentFailure fails the row now, RetryLater picks
        the time, and TransportUnavailable is an outage, which costs no attempt.
        """

    def send_batch(self, envelopes: Sequence[Envelope]) -> Sequence[Exception | None]:
        """Override this to pipeline. Return, in order, None or what send() would raise for each envelope.

        Envelopes past the end of a shorter list count as unsent. Raising is the outcome of them all.
        """
        outcomes: list[Exception | None] = []
        for envelope in envelopes:
            try:
                self.send(envelope)
            except Exception as error:
                return [*outcomes, error]
            outcomes.append(None)
        return outcomes

    def close(self) -> None:  # noqa: B027
        """Release connections. Called once, when the worker ends."""
