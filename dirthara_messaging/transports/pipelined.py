"""What the brokers' transports share: encoding, one deadline, and finding the message that spoils a batch."""

import time
from abc import abstractmethod
from collections.abc import Sequence

from ..envelope import Envelope
from ..exceptions import PermanentFailure, TransportUnavailable
from .base import Transport
from .wire import to_cloudevent

Outcome = Exception | None
Outgoing = tuple[Envelope, bytes]

# The rest of SEND_TIMEOUT is left for closing a connection and for a busy machine.
SHARE_OF_SEND_TIMEOUT = 0.7


class Suspect(Exception):
    """The broker refused this message, or one that went with it. If it went alone, its outcome is `if_alone`."""

    def __init__(self, if_alone: Exception) -> None:
        self.if_alone = if_alone


class PipelinedTransport(Transport):
    timeout: float

    @property
    def exchange_timeout(self) -> float:
        """How long one exchange with the broker may take."""
        return min(self.timeout, self.send_timeout * SHARE_OF_SEND_TIMEOUT)

    @abstractmethod
    def transmit(self, messages: Sequence[Outgoing], deadline: float) -> Sequence[Outcome]:
        """Send them all, and wait for the broker's answers until `deadline` on the monotonic clock."""

    def send(self, envelope: Envelope) -> None:
        if error := self.send_batch([envelope])[0]:
            raise error

    def send_batch(self, envelopes: Sequence[Envelope]) -> Sequence[Outcome]:
        outcomes: dict[int, Outcome] = {}
        messages: dict[int, Outgoing] = {}
        for index, envelope in enumerate(envelopes):
            try:
                messages[index] = (envelope, to_cloudevent(envelope))
            except PermanentFailure as error:
                outcomes[index] = error
                if self.stops_at_first_failure:
                    break
        if messages:
            outcomes |= self._transmit_and_isolate(
                messages, time.monotonic() + self.send_timeout * SHARE_OF_SEND_TIMEOUT
            )
        sent = next((index for index in range(len(envelopes)) if index not in outcomes), len(envelopes))
        return [outcomes[index] for index in range(sent)]

    def _transmit_and_isolate(self, messages: dict[int, Outgoing], deadline: float) -> dict[int, Outcome]:
        """Send suspects again in halves, until the broker takes each one or refuses it alone."""
        now = time.monotonic()
        try:
            if now >= deadline:
                raise TransportUnavailable("SEND_TIMEOUT ran out in the search for a refused message.")
            answers = self.transmit(list(messages.values()), min(deadline, now + self.timeout))
        except TransportUnavailable as error:
            return dict.fromkeys(messages, error)
        outcomes = dict(zip(messages, answers, strict=True))
        if len(messages) == 1:
            return {index: each.if_alone if isinstance(each, Suspect) else each for index, each in outcomes.items()}
        suspects = [index for index, outcome in outcomes.items() if isinstance(outcome, Suspect)]
        for index in suspects:
            del outcomes[index]
        middle = len(suspects) // 2
        for half in filter(None, (suspects[:middle], suspects[middle:])):
            outcomes |= self._transmit_and_isolate({index: messages[index] for index in half}, deadline)
            if self.stops_at_first_failure and any(outcomes.values()):
                break
        return outcomes
