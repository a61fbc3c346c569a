"""Subclasses of date and datetime, such as freezegun's. msgspec knows only the two classes themselves.

freezegun also replaces the names `date` and `datetime` in every module, so no type here is compared with them.
"""

from datetime import date, datetime
from typing import Any


def standard_class(cls: type) -> type | None:
    """The standard library's date or datetime, if this class is one of them or extends one."""
    if not issubclass(cls, date):
        return None
    return next(base for base in cls.__mro__ if base.__module__ == "datetime")


def standard_value(value: date) -> Any:
    """The equal date or datetime of the standard library's own class."""
    cls: Any = standard_class(type(value))
    if cls is type(value):
        return value
    return cls.combine(value, value.timetz()) if isinstance(value, datetime) else cls.fromordinal(value.toordinal())
