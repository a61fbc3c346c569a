"""Read the ids, times, states and names that an operator types."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from uuid import UUID

from django.utils import timezone
from django.utils.dateparse import parse_datetime

from ..conf.problems import suggest
from ..exceptions import InvalidOption, dotted
from ..registry import get_catalog
from ..schema import NO_RECEIVER, PROJECTION_PREFIX, Phase
from ..store import Store, stats
from ..store.states import State
from ..text import printable

MAX_IDS = 10_000
_UNITS = {
    spelling: unit
    for unit, short in {"seconds": "sec", "minutes": "min", "hours": "hr", "days": "day", "weeks": "wk"}.items()
    for spelling in (unit, unit[:-1], unit[0], short, f"{short}s")
}
_DATE = r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)"


def parse_id(text: str) -> UUID:
    """A message id in any letter case, with or without hyphens."""
    try:
        return UUID(text.strip().lower())
    except ValueError:
        raise InvalidOption(f'"{printable(text[:80])}" is no message id, which has 32 hexadecimal digits.') from None


def parse_ids(typed: Sequence[str]) -> list[UUID]:
    ids = list(dict.fromkeys(parse_id(part) for text in typed for part in re.findall(r"[^\s,]+", text) or [text]))
    if len(ids) > MAX_IDS:
        raise InvalidOption(f"{len(ids):,} ids are over the limit of {MAX_IDS:,}. Use filters, or several runs.")
    return ids


def parse_row_number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise InvalidOption(f'"{printable(text[:80])}" is not the number of a row.')
    return int(text)


def parse_lane(text: str) -> int:
    if not re.fullmatch("-?[0-9]{1,19}", text) or not -(2**63) <= int(text) < 2**63:
        raise InvalidOption(f'"{printable(text[:80])}" is not the number of a lane.')
    return int(text)


def parse_time(text: str) -> datetime:
    """A date or time with the year first, in TIME_ZONE unless it has an offset, or an age such as "2h"."""
    typed = " ".join(text.split())
    try:
        moment = _read_time(typed)
        if timezone.is_naive(moment):
            moment = moment.replace(tzinfo=timezone.get_current_timezone())
        in_utc = moment.astimezone(UTC)
        # MySQL has no earlier years, and a day more or less must not overflow.
        if not 1000 < in_utc.year < 9999:
            raise OverflowError
    except (ValueError, OverflowError):
        raise InvalidOption(
            f'"{printable(typed[:80])}" is no time between the years 1001 and 9998. Put the year first, as in'
            ' 2026-03-01 or "2026-03-01 14:30", or give an age such as 90m, 12h or 7d.'
        ) from None
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise InvalidOption(f'The clocks changed at "{typed}" in {moment.tzinfo}. Add an offset, such as +01:00.')
    return in_utc


def _read_time(typed: str) -> datetime:
    age = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)(?: ago)?", typed.lower())
    if age and age[2] in _UNITS:
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
    iso = re.sub(r" ?UTC$", "Z", typed.upper())
    iso = re.sub(_DATE, lambda day: f"{day[1]}-{day[2]:0>2}-{day[3]:0>2}", iso)
    if (moment := parse_datetime(iso)) is None:
        raise ValueError
    return moment


def parse_period(since: str | None, until: str | None) -> tuple[datetime | None, datetime | None]:
    """The same date at both ends means that whole day."""
    start, end = (None if text is None else parse_time(text) for text in (since, until))
    if start and start == end and re.fullmatch(_DATE, (until or "").strip()):
        end = (timezone.localtime(start) + timedelta(days=1)).astimezone(UTC)
    return start, end


def parse_states(typed: Sequence[str]) -> list[State]:
    """Empty for "all"."""
    words, choices = [text.strip().lower() for text in typed], ["all", *State.values]
    for word in words:
        if word not in choices:
            raise InvalidOption(f'"{printable(word[:80])}" is no state. {suggest(word, choices)}')
    return [] if "all" in words else list(map(State, words))


def parse_destinations(typed: Sequence[str], aliases: Sequence[str]) -> list[str]:
    """Each must be known to this process or have rows, since a mistyped name would look like an empty backlog."""
    names = {*get_catalog().destinations, NO_RECEIVER}
    if not names.issuperset(typed):
        for store in map(Store.using, aliases):
            with stats.reading(store):
                names.update(name for phase in Phase for name in stats.destinations_in(store, phase))
    return [find_destination(text, names) for text in typed]


def find_destination(text: str, names: Iterable[str]) -> str:
    """The exact name, or else the only one that differs by letter case or by "projection:"."""
    typed, choices = text.strip(), sorted(names)
    if typed in choices:
        return typed
    alike = [name for name in choices if name.casefold() in (typed.casefold(), PROJECTION_PREFIX + typed.casefold())]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise InvalidOption(f'"{typed}" could be {" or ".join(alike)}. Type one of them exactly.')
    raise InvalidOption(f'There is no destination "{printable(typed)}". {suggest(typed, choices)}')


def parse_name(text: str) -> Sequence[str]:
    """A known type, given by a name or by its class, stands for all the names that its rows may have."""
    catalog, typed = get_catalog(), text.strip()
    if typed in catalog.by_name:
        return (text, *catalog.by_name[typed].names)
    alike = [
        kind
        for cls, kind in list(catalog.types.items())
        if typed.casefold() in map(str.casefold, (*kind.names, dotted(cls), cls.__name__))
    ]
    if len(alike) > 1:
        raise InvalidOption(f'"{typed}" could be {" or ".join(kind.name for kind in alike)}. Type one of them exactly.')
    return (text, typed, *(alike[0].names if alike else ()))
