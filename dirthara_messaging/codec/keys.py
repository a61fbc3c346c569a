"""One text for equal values, in every process. It is stored, or hashed into ids and digests, so it must never change.

`key_text` is for a message's key and dedup_key. `canonical` is for a command's idempotency key and its other fields.
"""

import dataclasses
import json
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from uuid import UUID

import msgspec
from django.db.models import Model
from django.utils.datastructures import MultiValueDict
from django.utils.functional import Promise

from ..exceptions import InvalidMessageType, InvalidOption, dotted
from ..schema import MAX_KEY_LENGTH, MAX_NESTING
from . import ValueCodec, field_names

Key = str | int | UUID | Enum | Decimal | date | tuple["Key", ...]

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])


class Incomparable(Exception):
    """Its text says what the value holds."""


def key_text(value: object, label: str) -> str | None:
    """A key as the row stores it. None and "" are no key."""
    if value is None:
        return None
    text = value if type(value) is str else _unchecked_key_text(value, label)
    if len(text) > MAX_KEY_LENGTH:
        raise InvalidOption(f"{label} is over the limit of {MAX_KEY_LENGTH} characters. Use an id or a hash.")
    if "\0" in text or (not text.isascii() and any("\ud800" <= char <= "\udfff" for char in text)):
        raise InvalidOption(f"{label} holds NUL or a lone surrogate, which databases cannot store. Remove it.")
    return text or None


def _unchecked_key_text(value: object, label: str) -> str:
    if isinstance(value, Enum):
        return _unchecked_key_text(value.value, label)
    if isinstance(value, tuple):
        return msgspec.json.encode([key_text(part, label) for part in value]).decode()
    # Stored rows spell numbers, and times without a zone, a little differently than stored digests do.
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    if isinstance(value, int | date) and not _is_aware(value):
        return str(value)
    if isinstance(value, str | Promise | UUID | datetime) and (text := _scalar_text(value)) is not None:
        return text
    raise InvalidOption(f"{label} is a {dotted(type(value))}. Use text, an integer, a UUID, or a tuple of those.")


def compared_fields(cls: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls) if field.compare)
    return field_names(cls)


def canonical(value: object, codecs: Mapping[type, ValueCodec], depth: int = 0) -> str:
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if (text := _scalar_text(value)) is not None:
        return json.dumps(text)
    if depth > MAX_NESTING:
        raise Incomparable(f"more than {MAX_NESTING} levels, or itself")

    def inner(part: object) -> str:
        return canonical(part, codecs, depth + 1)

    if isinstance(value, Enum):
        return inner(value.value)
    if type(value) in codecs:
        return inner(codecs[type(value)].encode(value))
    if isinstance(value, Model):
        if value.pk is None:
            raise Incomparable(f"an unsaved {value._meta.label}")
        return inner((value._meta.label, value.pk))
    if isinstance(value, Mapping):
        pairs = value.lists() if isinstance(value, MultiValueDict) else value.items()
        return "{" + ",".join(sorted(f"{inner(key)}:{inner(item)}" for key, item in pairs)) + "}"
    if isinstance(value, set | frozenset):
        return "<" + ",".join(sorted(map(inner, value))) + ">"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(inner, value)) + "]"
    return type(value).__name__ + inner(_fields_of(value))


def _scalar_text(value: object) -> str | None:
    """A number or UUID equals its own text, which is how a form or a header delivers it."""
    if isinstance(value, Enum):
        return None
    if isinstance(value, str | Promise | UUID):
        return str.__str__(str(value))
    if isinstance(value, int | float | Decimal):
        number = Decimal(repr(value) if isinstance(value, float) else value).normalize(_EXACT)
        return f"{number:f}" if abs(number.adjusted()) < 100 else str(number)
    if isinstance(value, datetime) and _is_aware(value):
        return value.astimezone(UTC).isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return str(value)
    return value.hex() if isinstance(value, bytes | bytearray | memoryview) else None


def _is_aware(value: object) -> bool:
    return isinstance(value, datetime) and value.utcoffset() is not None


def _fields_of(value: object) -> dict[str, object]:
    try:
        fields = {name: getattr(value, name) for name in compared_fields(type(value))}
    except (InvalidMessageType, AttributeError, NameError):
        raise Incomparable(f"a {dotted(type(value))}") from None
    # An object that keeps state without declaring any would equal every other of its class.
    if not fields and (type(value) is object or getattr(value, "__dict__", None)):
        raise Incomparable(f"a {dotted(type(value))}")
    return fields
