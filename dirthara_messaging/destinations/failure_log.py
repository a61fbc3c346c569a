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
    level, fate = _fate(envelope, error, failure, committed)
    summary, _, trace = describe(error, secrets).partition("\n")
    shown = safe_error(error, secrets)
    details = {
        "message_id": envelope.id,
        "message_name": envelope.name,
        "destination": envelope.destination,
        "attempt": envelope.attempt,
        "database": alias,
    }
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
        return logging.ERROR, "the handler had committed, so the row is delivered. See its on_commit hooks"
    if failure is None:
        return logging.WARNING, "another dispatcher has taken the row over"
    if failure.retry_in is None:
        return logging.ERROR, "the row has failed"
    # The last attempt may be a day away, which is too late to hear of a bug.
    is_news = envelope.attempt == 1 and not isinstance(error, RetryLater)
    return logging.ERROR if is_news else logging.WARNING, f"next attempt in {failure.retry_in:.1f} s"
