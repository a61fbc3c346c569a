"""The log line of a handler's or a transport's error."""

import logging
import sys
from collections.abc import Sequence

from ..envelope import Envelope
from ..exceptions import RetryLater
from ..store.settle import Failure
from ..text import describe, printable
from ..text.safe_errors import safe_error

logger = logging.getLogger("dirthara_messaging")


def log_failure(
    envelope: Envelope,
    error: BaseException,
    failure: Failure | None,
    alias: str,
    secrets: Sequence[str],
    *,
    committed: bool,
) -> None:
    _log(envelope, error, *_fate(envelope, error, failure, committed), alias, secrets)


def log_middleware_failure(envelope: Envelope, error: BaseException, alias: str, secrets: Sequence[str]) -> None:
    _log(envelope, error, logging.ERROR, "this came from MIDDLEWARE, after the handler's own error", alias, secrets)


def log_list_failure(first: Envelope, count: int, summary: str, alias: str) -> None:
    logger.warning(
        "A list of %d messages to %s raised %s; its parts then succeeded, so no attempt was spent.",
        count,
        first.destination,
        summary,
        extra=_details(first, alias),
    )


def summary_of(error: BaseException, secrets: Sequence[str]) -> str:
    return describe(error, secrets).partition("\n")[0]


def drop_frames(error: BaseException | None) -> None:
    """Frames that refer back to their error would wait for the garbage collector, with all their variables."""
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *members):
            drop_frames(other)


def _details(envelope: Envelope, alias: str) -> dict[str, object]:
    return {
        "message_id": envelope.id,
        "message_name": envelope.name,
        "destination": envelope.destination,
        "attempt": envelope.attempt,
        "database": alias,
    }


def _log(envelope: Envelope, error: BaseException, level: int, fate: str, alias: str, secrets: Sequence[str]) -> None:
    summary, _, trace = describe(error, secrets).partition("\n")
    shown = safe_error(error, secrets)
    details = _details(envelope, alias)
    if logger.isEnabledFor(level):
        path, line, function, _ = logger.findCaller()
        text = "%s %s to %s: attempt %d raised %s; %s."
        arguments = (printable(envelope.name), envelope.id, envelope.destination, envelope.attempt, summary, fate)
        exc_info = (type(shown), shown, shown.__traceback__)
        record = logger.makeRecord(logger.name, level, path, line, text, arguments, exc_info, function, details)
        if shown is not error:
            # A formatter prints this in place of its own traceback, whose lines of source may hold a URL too.
            record.exc_text = trace.strip()
        logger.handle(record)
    # From version 3, sentry-sdk makes no events of log records by default. Where it does, it drops this repeat.
    if level >= logging.ERROR and (sentry := sys.modules.get("sentry_sdk")):
        sentry.capture_exception(shown, contexts={"message": details})


def _fate(envelope: Envelope, error: BaseException, failure: Failure | None, committed: bool) -> tuple[int, str]:
    if committed:
        return (
            logging.ERROR,
            "the handler had committed, so the row is delivered. See its on_commit hooks and MIDDLEWARE",
        )
    if failure is None:
        return logging.WARNING, "another dispatcher has taken the row over"
    if failure.retry_in is None:
        return logging.ERROR, "the row has failed" + (", and its on_failed will run" if failure.has_on_failed else "")
    # The last attempt may be a day away, which is too late to hear of a bug.
    is_news = envelope.attempt == 1 and not isinstance(error, RetryLater)
    return logging.ERROR if is_news else logging.WARNING, f"next attempt in {failure.retry_in:.1f} s"
