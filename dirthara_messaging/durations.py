"""A length of time, as callers pass it."""

import math
from datetime import timedelta
from typing import Any


def seconds_in(value: Any) -> float:
    """Of a timedelta, a number, or a number as text. Anything else gives NaN, which passes no test of a range."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
