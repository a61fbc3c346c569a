"""How a send can end, besides success and the user's own error, and what each error costs its row."""

import random
from collections.abc import Sequence

from ..envelope import Envelope
from ..exceptions import MessageAbandoned, PermanentFailure, RetryLater, Snooze
from ..schema import MAX_SECONDS
from ..store.settle import Failure
from ..text import describe
from .base import Destination


class StopBatch(Exception):
    """The row and those after it cannot be tried now, through no fault of theirs."""


class Interrupted(StopBatch):
    """The row's database connection was lost while its handler ran. Its cause is what to record."""


class HookFailed(Exception):
    """The handler has committed. Its cause is what an on_commit hook or middleware then raised."""


def failure_of(destination: Destination, envelope: Envelope, error: BaseException) -> Failure:
    if isinstance(error, Snooze):
        return Failure.snooze(min(error.seconds, MAX_SECONDS))
    return Failure(
        describe(error, destination.settings.secrets),
        _retry_in(envelope.attempt, destination.retry_schedule(envelope), error),
        has_on_failed=destination.has_on_failed(envelope),
    )


def _retry_in(attempt: int, schedule: Sequence[float], error: BaseException) -> float | None:
    if attempt > len(schedule) or isinstance(error, PermanentFailure | MessageAbandoned):
        return None
    if isinstance(error, RetryLater):
        return min(max(error.seconds, 0), MAX_SECONDS)
    # Never later than the schedule says, so that a test which advances by it finds the row due.
    return schedule[attempt - 1] * random.uniform(0.8, 1)
