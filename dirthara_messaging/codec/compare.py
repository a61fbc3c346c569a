"""Find where a decoded value differs from the one that was encoded.

`==` is not enough: it gives the wrong answer for classes without __eq__, and datetimes in a repeated DST hour.
"""

from collections.abc import Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple
from uuid import UUID

from django.utils import functional

from ..exceptions import InvalidMessageType
from ..schema import MAX_NESTING
from .shapes import ValueCodec, declared_fields, field_names

_SCALARS = frozenset({str, int, float, bool, bytes, type(None), UUID})
_VALUES = _SCALARS | {Decimal, datetime, date, time, timedelta}
_CACHES = (cached_property, functional.cached_property)
_MISSING = object()


class Difference(NamedTuple):
    path: str
    sent: object
    back: object

    def inside(self, step: str) -> "Difference":
        return self._replace(path=step + self.path)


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


def difference(sent: Any, back: Any, codecs: Mapping[type, ValueCodec], depth: int = 0) -> Difference | None:
    """The first difference, or None when there is none."""
    cls: type = type(sent)
    if cls in _VALUES or isinstance(sent, date):
        return None if _is_same_value(sent, back, codecs) else Difference("", sent, back)
    if depth > MAX_NESTING:
        raise TooDeep
    if (names := declared_fields(cls)) is None and cls is type(back) and cls not in codecs and _is_plain(sent):
        names = _attributes(sent)
    if names is not None and cls is type(back):
        for name in names:
            ours, theirs = getattr(sent, name), getattr(back, name, _MISSING)
            if type(ours) in _SCALARS and ours == theirs:
                continue
            if found := difference(ours, theirs, codecs, depth + 1):
                return found.inside(f".{name}")
        return None
    if isinstance(sent, Mapping) and isinstance(back, dict) and sent.keys() == back.keys():
        differences = (difference(item, back[key], codecs, depth + 1) for key, item in sent.items())
        return next((found.inside("[...]") for found in differences if found), None)
    if cls in (list, tuple) and cls is type(back) and len(sent) == len(back):
        for index, (ours, theirs) in enumerate(zip(sent, back, strict=True)):
            if type(ours) in _SCALARS and ours == theirs:
                continue
            if found := difference(ours, theirs, codecs, depth + 1):
                return found.inside(f"[{index}]")
        return None
    return None if _is_same_value(sent, back, codecs) else Difference("", sent, back)


def _is_same_value(sent: Any, back: Any, codecs: Mapping[type, ValueCodec]) -> bool:
    cls = type(sent)
    if type(back) is Decimal:
        # Comparing a signalling NaN raises.
        return not back.is_nan() and sent == back
    if isinstance(sent, datetime):
        return isinstance(back, datetime) and sent.utcoffset() == back.utcoffset() and not sent - back
    if isinstance(sent, date):
        return isinstance(back, date) and sent.isoformat() == back.isoformat()
    if isinstance(sent, time):
        return type(back) is time and sent.isoformat() == back.isoformat()
    if cls in codecs and cls is type(back) and cls.__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
        return bool(codecs[cls].encode(sent) == codecs[cls].encode(back))
    # A subclass of a scalar (TextChoices, mark_safe) may arrive as the equal value of the declared type.
    comparable = cls is type(back) or type(back) in _SCALARS or isinstance(back, Enum | set | frozenset)
    return comparable and bool(sent == back)


def _attributes(value: object) -> tuple[str, ...] | None:
    """The attributes to compare. None means use ==, for a value that only pydantic can rebuild, such as a URL."""
    cls: type = type(value)
    try:
        fields = field_names(cls)
    except (InvalidMessageType, NameError, TypeError):
        return None
    if not all(hasattr(value, name) for name in fields):
        return None
    every = dict.fromkeys([*fields, *getattr(value, "__dict__", ())])
    return tuple(name for name in every if not isinstance(getattr(cls, name, None), _CACHES))


def _is_plain(value: object) -> bool:
    return type(value).__module__ not in ("builtins", "datetime", "decimal", "uuid") and not isinstance(value, Enum)
