"""Each destination's backlog in figures, at a cost that does not grow with the table."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from ...models import OutboxDestination
from ...registry import Catalog, get_catalog
from ...schema import NO_RECEIVER, Phase
from ..dispatcher.plan import dispatched_destinations
from ..local import scope_of
from ..store import Store, survey
from ..store.due import Scope
from ..store.prune import clock
from ..store.survey import FRONT_ROWS, Stretch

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
    dispatched = {each.name for each in dispatched_destinations(catalog)}
    stored_only = {name for name, each in catalog.destinations.items() if each.transport == "none"}
    with survey.reading(store):
        now = clock(store)
        present = {phase: set(survey.destinations_in(store, phase)) for phase in UNFINISHED}
        seen = {each.name: each for each in OutboxDestination.objects.using(alias).exclude(last_error="")}
        backlogs = []
        for name in sorted(dispatched.union(stored_only, *present.values())):
            backlog = Backlog(name, name in catalog.destinations or name == NO_RECEIVER, name in dispatched)
            if phases := [phase for phase in UNFINISHED if name in present[phase]]:
                backlog = _counted(store, backlog, _scope(catalog, name), phases, now, limit)
            if name in seen:
                # Only a successful send ends an outage, so one with nothing left to send would never end.
                down_since = seen[name].down_since if Phase.READY in phases else None
                backlog = replace(backlog, down_since=down_since, last_error=seen[name].last_error)
            backlogs.append(backlog)
    return Overview(alias, now, backlogs)


def _scope(catalog: Catalog, name: str) -> Scope:
    return scope_of(catalog, catalog.destinations[name]) if name in catalog.destinations else Scope(name)


def _counted(
    store: Store, backlog: Backlog, scope: Scope, phases: Collection[Phase], now: datetime, limit: int
) -> Backlog:
    name = backlog.destination
    reach = FRONT_ROWS
    front = survey.read_front(store, scope, now, reach + 1) if Phase.READY in phases else survey.Front()
    if limit > reach and front.leased + front.out_of_scope > reach / 2:
        reach = limit
        front = survey.read_front(store, scope, now, reach + 1)
    stretches = [
        Stretch(Phase.READY, name, until=now),
        Stretch(Phase.READY, name, after=now),
        Stretch(Phase.HELD, name),
        Stretch(Phase.FAILED, name),
    ]
    come_due, scheduled, held, failed = survey.count_each(store, stretches, limit + front.leased + 1)
    oldest = survey.oldest_due(store, name) if front.rows else None
    return replace(
        backlog,
        due=Count.up_to(limit, max(come_due - front.leased, 0)),
        scheduled=Count.up_to(limit, scheduled),
        held=Count.up_to(limit, held),
        failed=Count.up_to(limit, failed),
        processing=Count.up_to(limit, front.leased),
        stale=Count.up_to(limit, front.stale),
        unhandled=Count(min(front.out_of_scope, limit), front.out_of_scope > limit or front.rows > reach),
        unhandled_names=tuple(survey.names_out_of_scope(store, scope)) if front.out_of_scope else (),
        oldest_due_age=max(now - oldest, timedelta()) if oldest else None,
    )
