"""Readers of single values. Each takes text too, as it comes from the environment."""

import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from ..schema import MAX_SECONDS

_T = TypeVar("_T")
Reader = Callable[[Any], _T]

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Expected(ValueError):
    """Its text completes the sentence "... must be"."""


def _number(value: Any, low: float, high: float, what: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise Expected(what) from None
    if isinstance(value, bool) or not low <= number <= high:
        raise Expected(what)
    return number


def whole(low: int, high: int) -> Reader[int]:
    what = f"a whole number from {low} to {high}"

    def read(value: Any) -> int:
        number = _number(value, low, high, what)
        if not number.is_integer():
            raise Expected(what)
        return int(number)

    return read


def seconds(low: float = 0) -> Reader[float]:
    def read(value: Any) -> float:
        number = value.total_seconds() if isinstance(value, timedelta) else value
        return _number(number, low, MAX_SECONDS, f"a timedelta or a number of seconds, {low:g} to {MAX_SECONDS}")

    return read


def boolean(value: Any) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise Expected("True or False") from None


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise Expected("one line of text")
    return value.strip()


def word(limit: int) -> Reader[str]:
    def read(value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(rf"\w[\w.:/@+-]{{0,{limit - 1}}}", value.strip()):
            raise Expected(f"up to {limit} letters, digits and . _ - : / @ +")
        return value.strip()

    return read


def reference(value: Any) -> Any:
    if not callable(value) and not (isinstance(value, str) and value.strip()):
        raise Expected("a dotted path")
    return value.strip() if isinstance(value, str) else value


def builtin_or_reference(value: Any) -> Any:
    found = reference(value)
    return found.lower() if isinstance(found, str) and "." not in found else found


def mapping(value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise Expected("a dict")
    return value


def optional(read: Reader[_T]) -> Reader[_T | None]:
    def read_optional(value: Any) -> _T | None:
        if value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null")):
            return None
        try:
            return read(value)
        except Expected as expected:
            raise Expected(f"None or {expected}") from None

    return read_optional


def several(read: Reader[_T]) -> Reader[tuple[_T, ...]]:
    def read_several(value: Any) -> tuple[_T, ...]:
        if isinstance(value, str):
            value = [item for item in value.strip().strip("[]()").split(",") if item.strip()]
        if not isinstance(value, list | tuple):
            raise Expected("a list")
        try:
            return tuple(read(item) for item in value)
        except Expected as expected:
            raise Expected(f"a list in which each item is {expected}") from None

    return read_several
