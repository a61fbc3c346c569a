"""Choose rows by what an operator types."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from functools import reduce
from operator import or_
from uuid import UUID

from django.db.models import Q
from django.db.models.functions import Lower
from django.db.models.lookups import Contains
from django.utils import timezone
from django.utils.dateparse import parse_datetime

from ..exceptions import InvalidOption
from ..models import OutboxMessageQuerySet
from ..schema import MAX_CORRELATION_LENGTH, lane_of
from ..store.states import State
from ..text import printable

_NOTHING = Q(pk__in=[])
_UNITS = {
    spelling: unit
    for unit, short in {"seconds": "sec", "minutes": "min", "hours": "hr", "days": "day", "weeks": "wk"}.items()
    for spelling in (unit, unit[:-1], unit[0], short, f"{short}s")
}


def parse_id(text: str) -> UUID:
    """A message id in any letter case, with or without hyphens."""
    try:
        return UUID(text.strip().lower())
    except ValueError:
        raise InvalidOption(f'"{printable(text[:80])}" is no message id, which has 32 hexadecimal digits.') from None


def parse_time(text: str) -> datetime:
    """A date or time with the year first, in TIME_ZONE unless it has an offset, or an age such as "2h"."""
    typed = " ".join(text.split())
    try:
        moment = _read_time(typed)
        if timezone.is_naive(moment):
            moment = moment.replace(tzinfo=timezone.get_current_timezone())
        in_utc = moment.astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidOption(
            f'"{printable(typed[:80])}" is no time. Put the year first, as in 2026-03-01 or "2026-03-01 14:30",'
            " or give an age such as 90m, 12h or 7d."
        ) from None
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise InvalidOption(f'The clocks changed at "{typed}" in {moment.tzinfo}. Add an offset, such as +01:00.')
    return in_utc


def _read_time(typed: str) -> datetime:
    age = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)(?: ago)?", typed.lower())
    if age and age[2] in _UNITS:
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
    iso = re.sub(r" ?UTC$", "Z", typed.upper())
    iso = re.sub(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)", lambda day: f"{day[1]}-{day[2]:0>2}-{day[3]:0>2}", iso)
    if (moment := parse_datetime(iso)) is None:
        raise ValueError
    return moment


def _storable(texts: Sequence[str]) -> list[str]:
    """No row holds NUL or a lone surrogate, and drivers refuse to ask for one."""
    return [text for text in texts if not re.search("[\0\ud800-\udfff]", text)]


def with_key(*keys: str) -> Q:
    """The lane finds the rows by index, and keeps apart keys that a collation would fold."""
    wanted = _storable(keys)
    return Q(lane__in=[lane_of(key) for key in wanted], key__in=wanted)


def with_correlation_id(text: str) -> Q:
    """Every row of one chain, including the message that began it, whose own id is the chain's."""
    typed = text.strip()[:MAX_CORRELATION_LENGTH]
    try:
        first = parse_id(typed)
    except InvalidOption:
        return Q(correlation_id__in=_storable([typed]))
    return Q(correlation_id__in={typed, str(first)}) | Q(message_id=first)


def _with_error(text: str) -> Q:
    """The text of an error group has an ellipsis for what varies, so each part around one must be there."""
    return Q(*(_containing(part) for part in text.split("…")))


def _containing(text: str) -> Q:
    # On MySQL icontains follows the column's exact collation, and SQLite lowers ASCII alone.
    return Q(last_error__icontains=text) | Q(Contains(Lower("last_error"), text.lower()))


@dataclass(frozen=True)
class Filters:
    """A row must match every field that is given, and any one of that field's values."""

    ids: Sequence[UUID] = ()
    states: Sequence[State] = ()
    destinations: Sequence[str] = ()
    names: Sequence[str] = ()
    keys: Sequence[str] = ()
    correlation_ids: Sequence[str] = ()
    # Text that the last error contains, in any letter case.
    errors: Sequence[str] = ()
    # When the message was published: from `since`, and before `until`.
    since: datetime | None = None
    until: datetime | None = None

    def __post_init__(self) -> None:
        if self.since and self.until and self.since >= self.until:
            raise InvalidOption("--since is not before --until, so no row can match. Swap them.")

    def __bool__(self) -> bool:
        return any(getattr(self, field.name) for field in fields(self))

    def apply(self, rows: OutboxMessageQuerySet) -> OutboxMessageQuerySet:
        if self.states:
            rows = reduce(or_, (getattr(rows, State(state).value)() for state in self.states))
        errors = [_with_error(text) for text in _storable(self.errors)]
        conditions = [
            (self.ids, Q(message_id__in=self.ids)),
            (self.destinations, Q(destination__in=_storable(self.destinations))),
            (self.names, Q(name__in=_storable(self.names))),
            (self.keys, with_key(*self.keys)),
            (self.correlation_ids, reduce(or_, map(with_correlation_id, self.correlation_ids), _NOTHING)),
            (self.errors, reduce(or_, errors, _NOTHING)),
            (self.since, Q(created_at__gte=self.since)),
            (self.until, Q(created_at__lt=self.until)),
        ]
        return rows.filter(*(condition for given, condition in conditions if given))
