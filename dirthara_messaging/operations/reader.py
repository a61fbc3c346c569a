"""Find, count and load the rows of a selection. It chooses the index that `store.walk` reads."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from django.db.models import Q, QuerySet

from .. import compat
from ..models import OutboxMessage, OutboxMessageQuerySet
from ..models.fields import UTCNow
from ..registry import get_catalog
from ..schema import REPLACE_LANES, Phase
from ..store import Store, stats, walk
from ..store.prune import clock
from ..store.states import MAIN_STATES, State
from ..store.stats import DueRange
from ..store.walk import IndexRange
from .errors import ERROR_START
from .selection import Selection, chain_ids, storable

COUNT_LIMIT = 10_000
# How many rows are searched for something that no index serves, such as a name or a failed attempt.
SEARCH_LIMIT = 10_000
_TICK = timedelta(microseconds=1)

if TYPE_CHECKING:

    class Row(OutboxMessage):
        """As `for_lists` loads it."""

        seen_at: datetime
        error_start: str
else:
    Row = OutboxMessage


def for_lists(rows: QuerySet[OutboxMessage]) -> QuerySet[Row]:
    listed: Any = rows.defer("payload", "headers", "last_error").annotate(seen_at=UTCNow(), error_start=ERROR_START)
    return listed  # type: ignore[no-any-return]


class Count(NamedTuple):
    value: int = 0
    # Counting stopped here, so there may be more.
    capped: bool = False

    @classmethod
    def up_to(cls, limit: int, counted: int) -> "Count":
        return cls(min(counted, limit), counted > limit)

    def __bool__(self) -> bool:
        return self.value > 0

    def __str__(self) -> str:
        return f"{self.value:,}{'+' if self.capped and self else ''}"


NO_ROWS = Count()


def between(phase: Phase, destination: str, since: datetime | None, before: datetime | None) -> DueRange:
    return DueRange(phase, destination, since and since - _TICK, before and before - _TICK)


def is_ordered_by_time(selection: Selection) -> bool:
    """Whether the due index finds and orders its rows. Otherwise their ids order them."""
    fits_index = selection.states or selection.destinations or selection.since or selection.until
    return bool(fits_index) and not _is_exact_search(selection)


def is_latest_first(selection: Selection) -> bool:
    """Only waiting rows are listed in the order in which they will go."""
    has_finished_rows = not selection.states or {State.DELIVERED, State.FAILED} & set(selection.states)
    return bool(has_finished_rows) or not is_ordered_by_time(selection)


def _is_exact_search(selection: Selection) -> bool:
    by_lane = selection.lanes or selection.keys or selection.replace_keys
    return bool(selection.ids or by_lane or selection.correlation_ids or selection.search)


class Reader:
    """One look at one database. It finds and counts no row outside `rows`. Get it from `reading`."""

    def __init__(self, store: Store, rows: OutboxMessageQuerySet) -> None:
        self.store = store
        self.alias: str = store.connection.alias
        self.rows = rows.using(self.alias)
        # `rows` as SQL.
        self.visible = walk.condition_of(self.rows)
        self.is_restricted = compat.is_filtered(self.rows)
        self.now = clock(store)
        self._destinations: dict[Phase, list[str]] = {}

    def destinations(self, phase: Phase) -> list[str]:
        """Those that have such rows, visible or not."""
        if phase not in self._destinations:
            self._destinations[phase] = stats.destinations_in(self.store, phase, get_catalog().destinations)
        return self._destinations[phase]

    def visible_destinations(self) -> set[str]:
        ranges = [DueRange(phase, name) for phase in Phase for name in self.destinations(phase)]
        if self.is_restricted:
            counts = stats.count_each(self.store, [(each, [self.visible]) for each in ranges], SEARCH_LIMIT)
            ranges = [each for each, (_, visible) in zip(ranges, counts, strict=True) if visible]
        return {each.destination for each in ranges}

    def load(self, ids: Collection[int]) -> list[Row]:
        """In the order given, without those that are gone."""
        found = {row.pk: row for row in for_lists(self.rows.filter(pk__in=ids))}
        return [found[row_id] for row_id in ids if row_id in found]

    def first(self, selection: Selection, size: int) -> list[Row]:
        return self.load(walk.page(self.store, self.ranges(selection), size, SEARCH_LIMIT).ids)

    def count(self, selection: Selection, limit: int = COUNT_LIMIT) -> Count:
        return Count(*walk.count(self.store, self.ranges(selection), limit))

    def ranges(self, selection: Selection, matches: OutboxMessageQuerySet | None = None) -> list[IndexRange]:
        """Together they hold each selected row once. Pass `matches` to narrow the selection further."""
        matches = selection.apply(self.rows) if matches is None else matches
        found = []
        for condition, ranges in self._sources(selection):
            wanted = walk.condition_of(matches.filter(condition))
            found += [each._replace(wanted=wanted) for each in ranges]
            # A row whose key is also its correlation id counts once.
            matches = matches.exclude(condition)
        return found

    def _sources(self, selection: Selection) -> Iterator[tuple[Q, Sequence[IndexRange]]]:
        """Groups of ranges, each with a condition that keeps its rows out of the later groups."""
        if is_ordered_by_time(selection):
            yield Q(), [IndexRange.of_times(self.store, each) for each in dict.fromkeys(self._times(selection))]
        elif not _is_exact_search(selection):
            yield Q(), [IndexRange.of_table(self.store)]
        elif selection.ids:
            yield self._of_messages(selection.ids)
        elif selection.lanes:
            yield Q(), self._of_lanes(selection, set(selection.lanes))
        elif selection.replace_keys:
            yield Q(), self._across_lanes([REPLACE_LANES], Q(replace_key__in=storable(selection.replace_keys)))
        elif selection.keys:
            yield self._of_keys(selection, selection.keys)
        else:
            if not selection.correlation_ids:
                yield self._of_keys(selection, selection.searched_keys)
            spellings, first_ids = chain_ids(selection.correlation_ids or [selection.search])
            yield self._of_messages(first_ids)
            yield Q(correlation_id__in=spellings), [IndexRange.of_correlation(self.store, each) for each in spellings]

    def _times(self, selection: Selection) -> Iterator[DueRange]:
        """Ready rows always get one range for the past and one for the future, so no two ranges partly overlap."""
        for rule in (rule for state in selection.states or MAIN_STATES for rule in state.rules):
            for destination in selection.destinations or self.destinations(rule.phase):
                whole = between(rule.phase, destination, selection.since, selection.until)
                past = whole._replace(until=min(self.now, whole.until or self.now))
                if rule.phase is not Phase.READY:
                    yield past if selection.ends_now else whole
                    continue
                if not rule.only_future:
                    yield past
                if not rule.only_past and not selection.ends_now:
                    yield whole._replace(after=max(self.now, whole.after or self.now))

    def _of_messages(self, message_ids: Sequence[UUID]) -> tuple[Q, list[IndexRange]]:
        ids = list(self.rows.filter(message_id__in=message_ids).values_list("pk", flat=True))
        return Q(pk__in=ids), [IndexRange.of_table(self.store, ids)] if ids else []

    def _of_keys(self, selection: Selection, keys: Sequence[str]) -> tuple[Q, list[IndexRange]]:
        lanes = selection.lanes_of(keys)
        with_key = Q(key__in=lanes.keys)
        return with_key, self._of_lanes(selection, lanes.known) + self._across_lanes(lanes.other_ranges(), with_key)

    def _across_lanes(self, ranges: Iterable[tuple[int, int]], condition: Q) -> list[IndexRange]:
        fitting = walk.condition_of(OutboxMessage.objects.using(self.alias).filter(condition))
        return [IndexRange.of_lanes(self.store, first, last, fitting) for first, last in ranges]

    def _of_lanes(self, selection: Selection, lanes: Collection[int]) -> list[IndexRange]:
        """Unfinished rows have a range of their own, so they are found however many delivered ones the key has."""
        states = set(selection.states)
        sides = [False] if states == {State.DELIVERED} else [True, False]
        if selection.behind or selection.ahead_of or (states and states <= {State.HELD, State.BLOCKING}):
            sides = [True]
        return [
            IndexRange.of_lane(self.store, lane, name, in_order=side).between_ids(selection.behind, selection.ahead_of)
            for lane in lanes
            for name in set(selection.destinations) or stats.destinations_of(self.store, lane)
            for side in sides
        ]


@contextmanager
def reading(alias: str, rows: OutboxMessageQuerySet | None = None) -> Iterator[Reader]:
    store = Store.using(alias)
    with stats.reading(store):
        yield Reader(store, OutboxMessage.objects.all() if rows is None else rows)
