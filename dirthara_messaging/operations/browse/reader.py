"""Find, count and load the rows of a selection, in work that does not grow with the table."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Left

from ...exceptions import InvalidOption
from ...models import OutboxMessage
from ...models.fields import UTCNow
from ...registry import get_catalog
from ...schema import Phase, lane_of
from ...store import Store, stats, walk
from ...store.prune import clock
from ...store.stats import Stretch
from ...store.walk import Condition, Position, Run, Step
from ..overview import COUNT_LIMIT, Count
from ..selection import parse_id
from .errors import SUMMARY_LENGTH
from .selection import Selection

# How many rows a page looks at for a filter that no index serves.
REACH = 2_000
_TICK = timedelta(microseconds=1)

if TYPE_CHECKING:

    class Row(OutboxMessage):
        """As `for_lists` loads it."""

        seen_at: datetime
        error_start: str
else:
    Row = OutboxMessage


def for_lists(rows: QuerySet[OutboxMessage]) -> QuerySet[Row]:
    error_start = Left("last_error", SUMMARY_LENGTH + 1, output_field=TextField())
    listed: Any = rows.defer("payload", "headers", "last_error").annotate(seen_at=UTCNow(), error_start=error_start)
    return listed  # type: ignore[no-any-return]


def between(phase: Phase, destination: str, since: datetime | None, before: datetime | None) -> Stretch:
    return Stretch(phase, destination, since and since - _TICK, before and before - _TICK)


class Page(NamedTuple):
    steps: list[Step]
    # Where the next page starts, if there are rows left to look at.
    resume: Position | None

    @property
    def ids(self) -> list[int]:
        return [step.position.id for step in self.steps]


class Reader:
    """One look at one database. Get it from `reading`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.alias: str = store.connection.alias
        self.rows = OutboxMessage.objects.using(self.alias)
        self.now = clock(store)

    @cached_property
    def destinations(self) -> dict[Phase, list[str]]:
        return {phase: stats.destinations_in(self.store, phase, get_catalog().destinations) for phase in Phase}

    def load(self, ids: Collection[int]) -> list[Row]:
        """In the order given, without those that are gone."""
        found = {row.pk: row for row in for_lists(self.rows.filter(pk__in=ids))}
        return [found[row_id] for row_id in ids if row_id in found]

    def page(
        self,
        runs: Sequence[Run],
        size: int,
        start: Position | None = None,
        *,
        backwards: bool = False,
        reach: int = REACH,
    ) -> Page:
        steps = walk.walk(self.store, runs, start, backwards=backwards)
        found: list[Step] = []
        passed: Position | None = None
        for step in islice(steps, reach):
            # Two runs may hold one row.
            if step.wanted and (not found or found[-1].position != step.position):
                if len(found) == size:
                    return Page(found, found[-1].position)
                found.append(step)
            passed = step.position
        return Page(found, passed if next(steps, None) else None)

    def count(
        self, runs: Sequence[Run], start: Position | None = None, *, backwards: bool = False, limit: int = COUNT_LIMIT
    ) -> Count:
        return Count(*walk.count(self.store, runs, limit, start, backwards=backwards))

    def runs(self, selection: Selection, matches: QuerySet[OutboxMessage] | None = None) -> list[Run]:
        """Ranges of indexes that together hold the selection, each able to tell which of its rows match."""
        if matches is None:
            matches = self.rows.filter(selection.condition(self.now))
        if selection.key or selection.q:
            runs = []
            for condition, own in self._searches(selection):
                runs += [run._replace(wanted=self._sql(matches.filter(condition))) for run in own]
                # A row whose key is also its correlation id counts once.
                matches = matches.exclude(condition)
            return runs
        if selection.is_by_time:
            runs = [Run.of_stretch(self.store, stretch) for stretch in self._stretches(selection)]
        else:
            runs = [Run.of_table(self.store)]
        wanted = self._sql(matches)
        return [run._replace(wanted=wanted) for run in runs]

    def _stretches(self, selection: Selection) -> Iterator[Stretch]:
        for phase, side in selection.situation.parts:
            for destination in [selection.destination] if selection.destination else self.destinations[phase]:
                stretch = between(phase, destination, selection.since, selection.end(self.now))
                if side == "past":
                    stretch = stretch._replace(until=min(self.now, stretch.until or self.now))
                elif side == "future":
                    stretch = stretch._replace(after=max(self.now, stretch.after or self.now))
                yield stretch

    def _searches(self, selection: Selection) -> Iterator[tuple[Q, list[Run]]]:
        store, typed = self.store, selection.q.strip()
        for lane in map(lane_of, [selection.key] if selection.key else sorted({selection.q, typed})):
            destinations = [selection.destination] if selection.destination else stats.destinations_of(store, lane)
            # A key's unfinished rows are found however many delivered ones it has.
            sides = {"held": [True], "blocking": [True], "delivered": [False]}.get(selection.state, [True, False])
            yield (
                Q(lane=lane),
                [Run.of_lane(store, lane, name, in_order=side) for name in destinations for side in sides],
            )
        if selection.key:
            return
        spellings = {typed}
        with suppress(InvalidOption):
            message_id = parse_id(typed)
            spellings.add(str(message_id))
            if ids := list(self.rows.filter(message_id=message_id).values_list("pk", flat=True)):
                yield Q(pk__in=ids), [Run.of_table(store, ids)]
        yield Q(correlation_id__in=spellings), [Run.of_correlation(store, each) for each in spellings]

    def _sql(self, matches: QuerySet[OutboxMessage]) -> Condition:
        try:
            sql, params = matches.query.get_compiler(self.alias).compile(matches.query.where)
        except EmptyResultSet:
            return "FALSE", ()
        except FullResultSet:
            return "TRUE", ()
        return sql, params


@contextmanager
def reading(alias: str) -> Iterator[Reader]:
    store = Store.using(alias)
    store.require_migrated()
    with stats.reading(store):
        yield Reader(store)
