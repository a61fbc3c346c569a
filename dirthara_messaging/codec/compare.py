"""Find where a decoded value differs from the one that was encoded.

`==` will not do: it misjudges classes without __eq__, and datetimes in a repeated DST hour.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Any
from uuid import UUID

from django.utils import functional

from ..schema import MAX_NESTING
from .shapes import ValueCodec, declared_fields, field_names

_SCALARS = frozenset({str, int, float, bool, bytes, type(None), UUID})
_CACHES = (cached_property, functional.cached_property)
_MISSING = object()


class TooDeep(Exception):
    pass


def parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Each value directly inside this one, with its step in a field path."""
    cls: type = type(value)
    if isinstance(value, Mapping):
        for pair in value.items():
            yield from (("[...]", item) for item in pair)
    elif declared_fields(cls) is None and isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    else:
        yield from ((f".{name}", getattr(value, name)) for name in field_names(cls))


def difference(sent: Any, back: Any, codecs: Mapping[type, ValueCodec], depth: int = 0) -> str | None:
    """The path of the first difference ("" for the value itself), or None when there is none."""
    cls: type = type(sent)
    if depth > MAX_NESTING:
        raise TooDeep
    if isinstance(back, Decimal):
        # Comparing a signalling NaN raises.
        return None if not back.is_nan() and sent == back else ""
    if (names := declared_fields(cls)) is not None and cls is type(back):
        for name in names:
            ours, theirs = getattr(sent, name), getattr(back, name, _MISSING)
            if type(ours) in _SCALARS and ours == theirs:
                continue
            if (path := difference(ours, theirs, codecs, depth + 1)) is not None:
                return f".{name}{path}"
        return None
    if isinstance(sent, Mapping):
        if not isinstance(back, dict) or sent.keys() != back.keys():
            return ""
        paths = (difference(item, back[key], codecs, depth + 1) for key, item in sent.items())
        return next((f"[...]{path}" for path in paths if path is not None), None)
    if cls in (list, tuple):
        if cls is not type(back) or len(sent) != len(back):
            return ""
        for index, (ours, theirs) in enumerate(zip(sent, back, strict=True)):
            if type(ours) in _SCALARS and ours == theirs:
                continue
            if (path := difference(ours, theirs, codecs, depth + 1)) is not None:
                return f"[{index}]{path}"
        return None
    if isinstance(sent, datetime | time):
        same = isinstance(back, datetime | time) and sent.isoformat() == back.isoformat()
        return None if same else ""
    if cls in codecs and cls is type(back):
        compares_by_value = cls.__eq__ is not object.__eq__  # type: ignore[comparison-overlap]
        same = sent == back if compares_by_value else codecs[cls].encode(sent) == codecs[cls].encode(back)
        return None if same else ""
    if cls is type(back) and _is_plain(sent):
        for name in dict.fromkeys([*field_names(cls), *getattr(sent, "__dict__", ())]):
            if not isinstance(getattr(cls, name, None), _CACHES):
                path = difference(getattr(sent, name), getattr(back, name, _MISSING), codecs, depth + 1)
                if path is not None:
                    return f".{name}{path}"
        return None
    # A subclass of a scalar (TextChoices, mark_safe) may arrive as the equal value of the declared type.
    comparable = cls is type(back) or type(back) in _SCALARS or isinstance(back, Enum | set | frozenset)
    return None if comparable and sent == back else ""


def _is_plain(value: object) -> bool:
    return type(value).__module__ not in ("builtins", "datetime", "decimal", "uuid") and not isinstance(value, Enum)
