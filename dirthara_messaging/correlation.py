"""What is being handled now, so that what it publishes can say what caused it."""

from contextvars import ContextVar
from typing import NamedTuple

from .envelope import Envelope

CORRELATION_ID = "correlation_id"
CAUSATION_ID = "causation_id"


class Cause(NamedTuple):
    correlation_id: str
    causation_id: str

    @classmethod
    def of(cls, envelope: Envelope) -> "Cause":
        return cls(envelope.headers.get(CORRELATION_ID) or envelope.id, envelope.id)


current_cause: ContextVar[Cause | None] = ContextVar("dirthara_messaging_cause", default=None)
