"""Every error of the package. Errors name types and fields, never payloads."""

import math
from datetime import timedelta

from .durations import seconds_in


def dotted(target: object) -> str:
    """The name by which errors refer to a class or function."""
    return f"{getattr(target, '__module__', '?')}.{getattr(target, '__qualname__', type(target).__name__)}"


class MessagingError(Exception):
    """The base of every error here."""


class ConfigurationError(MessagingError):
    """DIRTHARA_MESSAGING, or the project around it, cannot work as written."""


class InvalidHandler(ConfigurationError):
    """A decorated function or class cannot serve as a handler."""


class DuplicateHandler(InvalidHandler):
    """A class that takes one handler has two."""


class RouteNotFound(MessagingError):
    """The message's exact class has no route."""


class DuplicateRoute(MessagingError):
    """The class has a route already, which stays."""


class InvalidMessageType(MessagingError):
    """Not a class, an abstract class, a Protocol, or a class whose instances cannot be stored."""


class UnserializableMessage(MessagingError):
    """A field of the message would not come back the same."""


class UnreadableMessage(MessagingError):
    """A stored or received payload does not fit its class."""


class MessageTooLarge(MessagingError):
    """The payload or the headers are over their limit."""


class InvalidOption(MessagingError, ValueError):
    """An argument such as key=, delay= or headers= cannot be used."""


class TransactionRequired(MessagingError):
    """No transaction is open on an outbox database, or several are and none was chosen."""


class OutboxDisabled(MessagingError):
    """ENABLED is False."""


class OutboxNotMigrated(MessagingError):
    """The database lacks the outbox's tables."""


class DispatchError(MessagingError):
    """A dispatcher cannot start, or cannot go on."""


class SendTimeout(MessagingError):
    """A handler or transport outlived SEND_TIMEOUT. Recorded on the row that it was given."""


class ConnectionLost(MessagingError):
    """A handler's database connection ended before its commit. Recorded on the row that it was given."""


class MessageAbandoned(MessagingError):
    """Dispatchers died again and again while they held this row alone. Recorded on that row."""


class MessageRefused(MessagingError):
    """The far side answered, and did not take this message. It is a failed attempt."""


class PermanentFailure(MessagingError):
    """Raised by a handler or transport: fail the row now, without retries."""


class RetryLater(MessagingError):
    """Raised by a handler or transport: this attempt failed, make the next one after `seconds`."""

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds_in(seconds)
        if not math.isfinite(self.seconds):
            raise InvalidOption("RetryLater takes a timedelta or a finite number of seconds, as in RetryLater(30).")
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"asked to be tried again in {self.seconds:g} seconds"


class Snooze(MessagingError):
    """Raised by a handler or transport: not now. Run it again after `seconds`, with no attempt spent."""

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds_in(seconds)
        if not 0 <= self.seconds < math.inf:
            raise InvalidOption("Snooze takes a timedelta or a number of seconds, zero or more, as in Snooze(30).")
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"asked to run again in {self.seconds:g} seconds"


class TransportUnavailable(MessagingError):
    """Raised by a transport: the destination is down, whatever the message. It costs no attempt."""

    def __init__(self, *args: object, retry_after: float | None = None) -> None:
        super().__init__(*args)
        self.retry_after = retry_after


class HandlerNotFound(MessagingError):
    """The command's or query's exact class has no handler."""


class DuplicateCommand(MessagingError):
    """The command already ran under this idempotency key, and STRICT is on."""


class IdempotencyConflict(MessagingError):
    """The command's marked fields repeat an earlier command's while its other fields differ."""


class InvalidIdempotencyKey(MessagingError):
    """An idempotency key is empty or of a type that cannot make a stable key."""


class UnserializableResult(MessagingError):
    """A handler's result cannot be kept for a duplicate of its command."""


class ResultUnavailable(MessagingError):
    """A duplicate's first result cannot be had: it was deleted, or the first command is still running."""


class UnsavedEvents(MessagingError):
    """A command ended while an aggregate still held recorded events."""
