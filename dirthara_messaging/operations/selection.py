"""Which rows an operator means. The admin's query string and the commands' options both become a Selection."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import reduce
from operator import or_
from typing import Any, Self
from uuid import UUID

from django.db.models import BooleanField, Q
from django.db.models.expressions import RawSQL
from django.db.models.functions import Lower
from django.db.models.lookups import Contains, Regex

from ..destinations import all_destinations
from ..exceptions import InvalidOption
from ..models import OutboxMessageQuerySet
from ..models.fields import UTCNow
from ..registry import get_catalog
from ..schema import MAX_CORRELATION_LENGTH, REPLACE_LANES
from ..store.states import State
from . import parsing
from .errors import CUT, ERROR_START, SUMMARY_LENGTH, VARIES, group_regex
from .lanes import KeyLanes

# What `Selection.parse` reads.
FILTERS = (
    *("id", "state", "destination", "tenant", "name", "key", "replace_key", "correlation_id", "error", "error_group"),
    *("q", "since", "until", "published_since", "published_until", "lane", "behind", "ahead_of"),
)


@dataclass(frozen=True)
class Selection:
    """A row must match every field that is given, and any one of that field's values."""

    ids: Sequence[UUID] = ()
    states: Sequence[State] = ()
    destinations: Sequence[str] = ()
    tenants: Sequence[str] = ()
    names: Sequence[str] = ()
    keys: Sequence[str] = ()
    replace_keys: Sequence[str] = ()
    correlation_ids: Sequence[str] = ()
    # Text that the last error contains, in any letter case.
    errors: Sequence[str] = ()
    # Each is the text of a group, as the overview and outbox_ready show it.
    error_groups: Sequence[str] = ()
    # A message id, a correlation id or a key.
    search: str = ""
    # When the row was delivered, failed or is due: from `since`, and before `until`.
    since: datetime | None = None
    until: datetime | None = None
    published_since: datetime | None = None
    published_until: datetime | None = None
    # A key may have several lanes: one for each tenant, and one for each replace_key.
    lanes: Sequence[int] = ()
    # A row's number. With its lane and destination, these give the rows that wait for it, or that it waits for.
    behind: int | None = None
    ahead_of: int | None = None

    @classmethod
    def parse(cls, typed: Mapping[str, Sequence[str]], aliases: Sequence[str]) -> Self:
        """From the texts given for each of FILTERS. Where a filter takes one value, the last counts."""
        given = {name: typed.get(name, ()) for name in FILTERS}
        if any("\0" in text for texts in given.values() for text in texts):
            raise InvalidOption("Null characters are not allowed in a filter.")
        # A script's unset variable must not widen the choice to every row. Only a key can consist of spaces.
        for name, texts in given.items():
            if any(not (text if name in ("key", "replace_key", "q") else text.strip(", \t\r\n")) for text in texts):
                raise InvalidOption(f'The filter "{name}" is empty. Give it a value, or leave it out.')
        if any(len(text.strip()) > SUMMARY_LENGTH + len(CUT) for text in given["error_group"]):
            raise InvalidOption("No error group has so long a text. Copy it from the overview or from outbox_ready.")
        last = {name: texts[-1] for name, texts in given.items() if texts}
        since, until = parsing.parse_period(last.get("since"), last.get("until"))
        published = parsing.parse_period(last.get("published_since"), last.get("published_until"))
        return cls(
            ids=parsing.parse_ids(given["id"]),
            states=parsing.parse_states(given["state"]),
            destinations=parsing.parse_destinations(given["destination"], aliases),
            names=list(dict.fromkeys(name for text in given["name"] for name in parsing.parse_name(text))),
            tenants=given["tenant"],
            keys=given["key"],
            replace_keys=given["replace_key"],
            lanes=list(map(parsing.parse_lane, given["lane"])),
            correlation_ids=given["correlation_id"],
            errors=[text.strip() for text in given["error"]],
            error_groups=given["error_group"],
            search=last.get("q", ""),
            since=since,
            until=until,
            published_since=published[0],
            published_until=published[1],
            behind=parsing.parse_row_number(last["behind"]) if "behind" in last else None,
            ahead_of=parsing.parse_row_number(last["ahead_of"]) if "ahead_of" in last else None,
        )

    def __post_init__(self) -> None:
        for since, until in ((self.since, self.until), (self.published_since, self.published_until)):
            if since and until and since >= until:
                raise InvalidOption("These times give a range that ends before it begins. Swap them.")

    def __bool__(self) -> bool:
        return any(getattr(self, field.name) for field in fields(self))

    @property
    def ends_now(self) -> bool:
        """A range such as "the past hour" leaves out next week's scheduled rows."""
        return bool(self.since and not self.until and self.since < datetime.now(UTC))

    @property
    def searched_keys(self) -> list[str]:
        """Spaces around a key may be part of it or an accident."""
        return [self.search, self.search.strip()] if self.search else []

    def lanes_of(self, keys: Sequence[str]) -> KeyLanes:
        return KeyLanes(storable(keys), storable(self.tenants))

    def _with_key(self, keys: Sequence[str], alias: str) -> Q:
        return Q(key__in=storable(keys)) if self.lanes else self.lanes_of(keys).condition(alias)

    def apply(self, rows: OutboxMessageQuerySet) -> OutboxMessageQuerySet:
        """The queryset reads the database's clock each time that it runs."""
        conditions: list[tuple[object, Any]] = [
            (self.ids, lambda: Q(message_id__in=self.ids)),
            (self.states, lambda: _any(map(_in_state, self.states))),
            (self.destinations, lambda: Q(destination__in=storable(self.destinations))),
            (self.names, lambda: Q(name__in=storable(self.names))),
            (self.tenants, lambda: Q(tenant__in=storable(self.tenants))),
            (self.keys, lambda: self._with_key(self.keys, rows.db)),
            (self.replace_keys, lambda: Q(lane__range=REPLACE_LANES, replace_key__in=storable(self.replace_keys))),
            (self.lanes, lambda: Q(lane__in=self.lanes)),
            (self.correlation_ids, lambda: _in_chain(self.correlation_ids)),
            (self.errors, lambda: _any(map(_with_error, storable(self.errors)))),
            (self.error_groups, lambda: _any(map(_in_group, storable(self.error_groups)))),
            (self.search, lambda: _in_chain([self.search]) | self._with_key(self.searched_keys, rows.db)),
            (self.since, lambda: Q(due_at__gte=self.since)),
            (self.until, lambda: Q(due_at__lt=self.until)),
            (self.ends_now, lambda: Q(due_at__lte=UTCNow())),
            (self.published_since, lambda: Q(created_at__gte=self.published_since)),
            (self.published_until, lambda: Q(created_at__lt=self.published_until)),
            (self.behind is not None, lambda: Q(in_order=True, id__gt=self.behind)),
            (self.ahead_of is not None, lambda: Q(in_order=True, id__lt=self.ahead_of)),
        ]
        return rows.filter(*(condition() for is_given, condition in conditions if is_given))


def storable(texts: Iterable[str]) -> list[str]:
    """No row holds NUL or a lone surrogate, and drivers refuse to ask for one."""
    return [text for text in texts if not re.search("[\0\ud800-\udfff]", text)]


def chain_ids(typed: Iterable[str]) -> tuple[list[str], list[UUID]]:
    """The correlation ids as they may be stored, and the ids of the messages that began those chains."""
    spellings, first_ids = set(), []
    for text in storable(typed):
        spellings.add(text.strip()[:MAX_CORRELATION_LENGTH])
        with suppress(InvalidOption):
            first_ids.append(parsing.parse_id(text))
    spellings.update(case(form) for each in first_ids for form in (str(each), each.hex) for case in (str, str.upper))
    return sorted(spellings), first_ids


def _any(conditions: Iterable[Q]) -> Q:
    return reduce(or_, conditions, Q(pk__in=[]))


def _in_state(state: State) -> Q:
    condition = state.condition(UTCNow())
    if state is not State.UNHANDLED:
        return condition
    scopes = [scope for each in all_destinations(get_catalog()).values() if (scope := each.scope()).condition]
    return condition & _any(
        Q(RawSQL(f"NOT (TRUE{scope.condition})", scope.params, BooleanField()), destination=scope.destination)
        for scope in scopes
    )


def _in_chain(correlation_ids: Sequence[str]) -> Q:
    spellings, first_ids = chain_ids(correlation_ids)
    return Q(correlation_id__in=spellings) | Q(message_id__in=first_ids)


def _in_group(text: str) -> Q:
    """Spaces around the text may be part of it or an accident."""
    return _any(Q(Regex(ERROR_START, group_regex(each))) for each in dict.fromkeys([text, text.strip()]))


def _with_error(text: str) -> Q:
    """A group's text may be pasted here, so the marks that it adds are not searched for."""
    return Q(*map(_containing, list(filter(None, text.removesuffix(CUT).split(VARIES))) or [text]))


def _containing(text: str) -> Q:
    if text.isascii():
        # On MySQL icontains follows the column's exact collation.
        return Q(Contains(Lower("last_error"), text.lower()))
    # SQLite, and PostgreSQL in the C locale, know the case of ASCII letters alone.
    spellings = (sorted({char, char.lower(), char.upper()}) for char in text)
    return Q(last_error__regex="".join(f"({'|'.join(map(re.escape, each))})" for each in spellings))
