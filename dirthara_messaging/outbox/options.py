"""Check the options of a publish, before any SQL."""

import math
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID

import msgspec
from django.conf import settings
from django.utils import timezone
from django.utils.functional import Promise

from ..correlation import CAUSATION_ID, CORRELATION_ID, current_cause
from ..exceptions import InvalidOption, MessageTooLarge, dotted
from ..schema import MAX_CORRELATION_LENGTH, MAX_HEADER_BYTES, MAX_KEY_LENGTH, MAX_SECONDS

Key = str | int | UUID | Enum | Decimal | date | tuple["Key", ...]


def key_text(value: object, label: str) -> str | None:
    """A key as the row stores it. None and "" are no key."""
    if value is None:
        return None
    text = value if type(value) is str else _as_text(value, label)
    if len(text) > MAX_KEY_LENGTH:
        raise InvalidOption(f"{label} is over the limit of {MAX_KEY_LENGTH} characters. Use an id or a hash.")
    if not _is_storable(text):
        raise InvalidOption(f"{label} holds NUL or a lone surrogate, which databases cannot store. Remove it.")
    return text or None


def _as_text(value: object, label: str) -> str:
    if isinstance(value, Enum):
        return _as_text(value.value, label)
    if isinstance(value, tuple):
        return msgspec.json.encode([key_text(part, label) for part in value]).decode()
    if isinstance(value, datetime) and timezone.is_aware(value):
        return value.astimezone(UTC).isoformat()
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    if isinstance(value, str | Promise | int | UUID | date):
        return str.__str__(str(value))
    raise InvalidOption(f"{label} is a {dotted(type(value))}. Use text, an integer, a UUID, or a tuple of those.")


def _is_storable(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text))


def due_time(delay: timedelta | float | None, at: datetime | None) -> float | datetime | None:
    """Seconds from now, or a time, or None for a message that is not delayed."""
    if at is None:
        seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
        if seconds is None:
            return None
        if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds > MAX_SECONDS:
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


def with_cause(headers: Mapping[str, str] | None) -> dict[str, str]:
    """The caller's headers, over the ids of the command or message that is being handled."""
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
