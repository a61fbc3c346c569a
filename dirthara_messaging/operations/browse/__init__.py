"""Look at rows: lists, failures by error and blocked keys. No read here grows with the table."""

from .errors import summary
from .failures import FailureGroup, failure_groups
from .keys import BlockedKey, blocked_keys, place_in_key
from .reader import REACH, Reader, Row, between, for_lists, reading
from .selection import Selection, matching
from .states import SITUATIONS, situation_of

__all__ = [
    "REACH",
    "SITUATIONS",
    "BlockedKey",
    "FailureGroup",
    "Reader",
    "Row",
    "Selection",
    "between",
    "blocked_keys",
    "failure_groups",
    "for_lists",
    "matching",
    "place_in_key",
    "reading",
    "situation_of",
    "summary",
]
