"""Each destination's backlog in figures, at a cost that does not grow with the table."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from ..destinations import deliverable_destinations, destination_for
from ..models import OutboxDestination
from ..registry import Catalog, get_catalog
from ..schema import NO_RECEIVER, Phase
from ..store import Store, stats
from ..store.due import Scope
from ..store.prune import clock
from ..store.stats import FRONT_ROWS, Stretch
from ..store.stranded import having_stranded_rows

COUNT_LIMIT = 10_000
UNFINISHED = (Phase.READY, Phase.HELD, Phase.FAILED)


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


@dataclass(frozen=True)
class Backlog:
    """A destination's unfinished rows. Due, scheduled, held, processing and failed do not overlap."""

    destination: str
    # Whether this process's settings and handlers know the destination, and whether a dispatcher would serve it.
    known: bool
    dispatched: bool
    due: Count = NO_ROWS
    scheduled: Count = NO_ROWS
    held: Count = NO_ROWS
    processing: Count = NO_ROWS
    failed: Count = NO_ROWS
    # The processing rows whose lease has ended.
    stale: Count = NO_ROWS
    # The rows that have come due for a local receiver, under a name or version that this process does not know.
    unhandled: Count = NO_ROWS
    unhandled_names: tuple[str, ...] = ()
    # Whether some held rows have no row left to wait for, as after a direct DELETE.
    has_stranded_rows: bool = False
    oldest_due_age: timedelta | None = None
    down_since: datetime | None = None
    # Of the latest outage, even one that is over. Its first line is a summary.
    last_error: str = ""


@dataclass(frozen=True)
class Overview:
    database: str
    # By the database's clock.
    now: datetime
    backlogs: list[Backlog]


def read_overview(alias: str, limit: int = COUNT_LIMIT) -> Overview:
    """Every destination that can have rows or has unfinished ones, by name. Counts stop at `limit`."""
    store, catalog = Store.using(alias), get_catalog()
    dispatched = {each.name for each in deliverable_destinations(catalog)}
    stored_only = {name for name, each in catalog.destinations.items() if each.transport == "none"}
    with stats.reading(store):
        figures = _Figures(store, catalog, limit)
        seen = {each.name: each for each in OutboxDestination.objects.using(alias).exclude(last_error="")}
    backlogs = []
    for name in sorted(dispatched.union(stored_only, *figures.present.values())):
        backlog = figures.fill(Backlog(name, name in catalog.destinations or name == NO_RECEIVER, name in dispatched))
        if name in seen:
            # Only a successful send ends an outage, so one with nothing left to send would never end.
            down_since = seen[name].down_since if name in figures.present[Phase.READY] else None
            backlog = replace(backlog, down_since=down_since, last_error=seen[name].last_error)
        backlogs.append(backlog)
    return Overview(alias, figures.now, backlogs)


class _Figures:
    """Each kind of figure is read for all destinations at once."""

    def __init__(self, store: Store, catalog: Catalog, limit: int) -> None:
        self.now = now = clock(store)
        self.present = {phase: stats.destinations_in(store, phase, catalog.destinations) for phase in UNFINISHED}
        self._limit = limit
        scopes = {name: _scope(catalog, name) for name in self.present[Phase.READY]}
        self._fronts = fronts = stats.read_fronts(store, list(scopes.values()), now, FRONT_ROWS + 1)
        # Where leases and unknown names fill most of the front, there may be more of them behind it.
        crowded = [name for name, front in fronts.items() if front.leased + front.out_of_scope > FRONT_ROWS / 2]
        self._reach = dict.fromkeys(crowded if limit > FRONT_ROWS else (), limit)
        fronts |= stats.read_fronts(store, [scopes[name] for name in self._reach], now, limit + 1)
        stretches = [
            *(Stretch(Phase.READY, name, until=now) for name, front in fronts.items() if front.rows > FRONT_ROWS),
            *(Stretch(Phase.READY, name, after=now) for name in scopes),
            *(Stretch(phase, name) for phase in (Phase.HELD, Phase.FAILED) for name in self.present[phase]),
        ]
        most_leased = max((front.leased for front in fronts.values()), default=0)
        self._counts = dict(zip(stretches, stats.count_each(store, stretches, limit + most_leased + 1), strict=True))
        self._oldest = stats.oldest_due(store, [name for name, front in fronts.items() if front.rows])
        self._unknown_names = stats.names_out_of_scopes(
            store, [scopes[name] for name, front in fronts.items() if front.out_of_scope]
        )
        self._stranded = having_stranded_rows(store, self.present[Phase.HELD])

    def fill(self, backlog: Backlog) -> Backlog:
        name, limit, counts = backlog.destination, self._limit, self._counts
        front, oldest = self._fronts.get(name, stats.Front()), self._oldest.get(name)
        come_due = counts.get(Stretch(Phase.READY, name, until=self.now), front.rows)
        may_be_more = front.out_of_scope > limit or front.rows > self._reach.get(name, FRONT_ROWS)
        return replace(
            backlog,
            due=Count.up_to(limit, max(come_due - front.leased, 0)),
            scheduled=Count.up_to(limit, counts.get(Stretch(Phase.READY, name, after=self.now), 0)),
            held=Count.up_to(limit, counts.get(Stretch(Phase.HELD, name), 0)),
            failed=Count.up_to(limit, counts.get(Stretch(Phase.FAILED, name), 0)),
            processing=Count.up_to(limit, front.leased),
            stale=Count.up_to(limit, front.stale),
            unhandled=Count(min(front.out_of_scope, limit), may_be_more),
            unhandled_names=tuple(self._unknown_names.get(name, ())),
            has_stranded_rows=name in self._stranded,
            oldest_due_age=max(self.now - oldest, timedelta()) if oldest else None,
        )


def _scope(catalog: Catalog, name: str) -> Scope:
    return destination_for(catalog, catalog.destinations[name]).scope() if name in catalog.destinations else Scope(name)
