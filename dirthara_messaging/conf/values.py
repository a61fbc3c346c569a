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


class _Mistyped(Expected):
    """The text is written wrongly, so the message explains how to write it and does not list the allowed values."""


def _refuse_leftovers(value: Any) -> None:
    """Some readers of .env files leave a comment or quotes in the value, which changes its meaning."""
    if not isinstance(value, str):
        return
    if re.search(r"\s#", value.strip()):
        raise _Mistyped("written without a # comment. In a .env file, give the comment a line of its own")
    if re.fullmatch(r"([\"']).*\1", value.strip()):
        raise _Mistyped("written without quotes inside its text. Remove them where the variable is set")


def _number(value: Any, low: float, high: float, what: str) -> float:
    _refuse_leftovers(value)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d\d0", value.strip()):
        raise _Mistyped("written with no separator of thousands, or for a fraction with no 0 at its end")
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
    _refuse_leftovers(value)
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise Expected("True or False") from None


def text(value: Any) -> str:
    _refuse_leftovers(value)
    return any_line(value)


def any_line(value: Any) -> str:
    """For text in which quotes and # have a meaning, as in an HTTP header."""
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise Expected("one line of text")
    return value.strip()


def word(limit: int) -> Reader[str]:
    def read(value: Any) -> str:
        _refuse_leftovers(value)
        if not isinstance(value, str) or not re.fullmatch(rf"\w[\w.:/@+-]{{0,{limit - 1}}}", value.strip()):
            raise Expected(f"up to {limit} letters, digits and . _ - : / @ +")
        return value.strip()

    return read


def reference(value: Any) -> Any:
    _refuse_leftovers(value)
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
        except _Mistyped:
            raise
        except Expected as expected:
            raise Expected(f"None or {expected}") from None

    return read_optional


def _items(listed: str) -> list[str]:
    if not listed:
        # An unset variable must not turn off every retry, or send an event nowhere.
        raise _Mistyped('a list, which is "[]" if it has no items')
    if re.search(r"\d,0\d\d\b", listed) or (", " in listed and re.search(r"\d,\d{3}\b", listed)):
        raise _Mistyped("written with commas only between its items, and none between thousands")
    return [item.strip().strip("\"'") for item in listed.strip("[]()").split(",") if item.strip()]


def several(read: Reader[_T]) -> Reader[tuple[_T, ...]]:
    def read_several(value: Any) -> tuple[_T, ...]:
        if isinstance(value, str):
            value = _items(value.strip())
        if not isinstance(value, list | tuple):
            raise Expected("a list")
        try:
            return tuple(read(item) for item in value)
        except _Mistyped:
            raise
        except Expected as expected:
            raise Expected(f"a list in which each item is {expected}") from None

    return read_several
