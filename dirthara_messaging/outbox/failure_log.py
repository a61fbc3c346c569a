"""The log line of a handler's or a transport's error."""

import logging
from collections.abc import Sequence

from ..envelope import Envelope
from ..text import describe, full_traceback, printable, redact
from .store.settle import Failure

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
    if committed:
        level, fate = logging.WARNING, "the handler had committed, so the row is delivered. See its on_commit hooks"
    elif failure is None:
        level, fate = logging.WARNING, "another dispatcher has taken the row over"
    elif failure.retry_in is None:
        level, fate = logging.ERROR, "the row has failed"
    else:
        level, fate = logging.WARNING, f"next attempt in {failure.retry_in:.1f} s"
    # The exception goes along, for error trackers, unless formatting it would print a secret,
    # a control character or a flood.
    trace = full_traceback(error)
    clean = len(trace) < 100_000 and redact(trace, secrets) == trace
    clean = clean and trace.replace("\n", "").replace("\t", "").isprintable()
    text = describe(error, secrets)
    logger.log(
        level,
        "%s %s to %s: attempt %d raised %s; %s.%s",
        printable(envelope.name),
        envelope.id,
        envelope.destination,
        envelope.attempt,
        text.partition("\n")[0],
        fate,
        "" if clean else text.partition("\n")[2],
        exc_info=error if clean else None,
        extra={
            "message_id": envelope.id,
            "message_name": envelope.name,
            "destination": envelope.destination,
            "attempt": envelope.attempt,
            "database": alias,
        },
    )
