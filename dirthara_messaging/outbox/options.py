"""Check the options of a publish, before any SQL."""

from collections.abc import Mapping
from datetime import datetime, timedelta

import msgspec
from django.conf import settings
from django.utils import timezone
from django.utils.functional import Promise

from ..codec.keys import Key, key_text
from ..correlation import CAUSATION_ID, CORRELATION_ID, current_cause
from ..durations import seconds_in
from ..exceptions import InvalidOption, MessageTooLarge
from ..schema import MAX_CORRELATION_LENGTH, MAX_HEADER_BYTES, MAX_SECONDS


def due_time(delay: timedelta | float | None, at: datetime | None) -> float | datetime | None:
    """Seconds from now, or a time, or None for a message that is not delayed."""
    if at is None:
        if delay is None:
            return None
        if not (seconds := seconds_in(delay)) <= MAX_SECONDS:
            raise InvalidOption("delay= takes a timedelta or a number of seconds, of up to ten years.")
        return seconds if seconds > 0 else None
    if delay is not None:
        raise InvalidOption("Give delay= or at=, not both.")
    if not isinstance(at, datetime) or not 1970 < at.year < 9999:
        raise InvalidOption("at= takes a datetime between the years 1971 and 9998.")
    if timezone.is_aware(at):
        return at
    if settings.USE_TZ:
        raise InvalidOption("at= has no time zone, so it could mean several moments. Use timezone.make_aware().")
    return timezone.make_aware(at, timezone.get_default_timezone())


def replace_key_text(replace_key: Key | None) -> str:
    if text := key_text(replace_key, "replace_key="):
        return text
    raise InvalidOption("replace_key= is empty, so all such messages would share it. Pass an id, such as the order's.")


def replacing(
    replace_key: Key | None, max_delay: timedelta | float | None, dedup_key: Key | None
) -> tuple[str, float | None]:
    """The replace_key as text, and max_delay in seconds."""
    if replace_key is None:
        raise InvalidOption("max_delay= limits how long replacements put a message off, so it needs replace_key=.")
    if dedup_key is not None:
        raise InvalidOption(
            "Give replace_key= or dedup_key=, not both. replace_key keeps the last message, and dedup_key the first."
        )
    seconds = None if max_delay is None else seconds_in(max_delay)
    if seconds is not None and not 0 <= seconds <= MAX_SECONDS:
        raise InvalidOption("max_delay= takes a timedelta or a number of seconds, from zero to ten years.")
    return replace_key_text(replace_key), seconds


def with_cause(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Add the correlation ids of the command or message that is being handled. The caller's own headers win."""
    cause = current_cause.get()
    merged = {CORRELATION_ID: cause.correlation_id, CAUSATION_ID: cause.causation_id} if cause else {}
    if headers is not None and not isinstance(headers, Mapping):
        raise InvalidOption("headers= takes a dict of text to text.")
    for name, value in (headers or {}).items():
        if not isinstance(name, str) or not name or not isinstance(value, str | Promise):
            raise InvalidOption(f"The header {name!r} must have text as its name and as its value. Use str().")
        merged[str.__str__(name)] = str.__str__(str(value))
    return merged


def header_columns(headers: Mapping[str, str], limit: int = MAX_HEADER_BYTES) -> tuple[str | None, str | None]:
    """The headers as JSON, and the correlation id as it is indexed."""
    if not headers:
        return None, None
    try:
        encoded = msgspec.json.encode(headers)
    except UnicodeEncodeError:
        raise InvalidOption("A header holds a lone surrogate, which is not Unicode text. Remove it.") from None
    if len(encoded) > limit:
        raise MessageTooLarge(
            f"The headers take {len(encoded)} bytes, over the limit of {limit}. Move data to the message."
        )
    return encoded.decode(), headers.get(CORRELATION_ID, "")[:MAX_CORRELATION_LENGTH].replace("\0", "") or None
