"""Each destination's backlog in figures, at a cost that does not grow with the table."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from ..destinations import all_destinations
from ..models import OutboxDestination
from ..registry import get_catalog
from ..schema import NO_RECEIVER, Phase
from ..store import stats
from ..store.due import Scope
from ..store.states import State
from ..store.stats import DueRange
from ..store.stranded import having_stranded_rows
from ..store.together import Query
from .reader import COUNT_LIMIT, NO_ROWS, SEARCH_LIMIT, Count, Reader

# Every unfinished row is in exactly one of these.
BACKLOG_STATES = (State.DUE, State.SCHEDULED, State.HELD, State.PROCESSING, State.FAILED)
# The states that a Backlog counts.
COUNTED_STATES = (*BACKLOG_STATES, State.STALE, State.UNHANDLED, State.RETRYING)
UNFINISHED = (Phase.READY, Phase.HELD, Phase.FAILED)
# Claimed rows lie among the due ones in the index, so this many more are read to count the due ones.
_ROOM_FOR_CLAIMS = 2_000
_KEEP_FAILING = "keep_failing"


@dataclass(frozen=True)
class Backlog:
    """A destination's unfinished rows."""

    destination: str
    # Whether this process's settings and handlers know the destination, and whether a dispatcher would serve it.
    known: bool
    dispatched: bool
    # For each of COUNTED_STATES.
    counts: Mapping[str, Count]
    # The retrying rows that have had more attempts than READINESS["MAX_ATTEMPTS"].
    keep_failing: Count
    unhandled_names: tuple[str, ...]
    # Whether some held rows have no row left to wait for, as after a direct DELETE.
    has_stranded_rows: bool
    oldest_due_age: timedelta | None
    # Set while rows wait for the outage to end.
    down_since: datetime | None
    # Set in its place once no row is left. Only a send can show that an outage is over.
    untried_outage_since: datetime | None
    # Of the latest outage, even one that is over. Its first line is a summary.
    last_error: str


@dataclass(frozen=True)
class Overview:
    database: str
    # By the database's clock.
    now: datetime
    backlogs: list[Backlog]


def read_overview(reader: Reader, limit: int = COUNT_LIMIT) -> Overview:
    """Every destination that can have rows or has unfinished ones, by name. Counts stop at `limit`.

    Each kind of figure is read for all destinations at once.
    """
    store, destinations = reader.store, all_destinations(get_catalog())
    names = {name for name, each in destinations.items() if each.can_deliver or each.settings.transport == "none"}
    names.update(*map(reader.destinations, UNFINISHED))
    if reader.is_restricted:
        names &= reader.visible_destinations()
    ready = reader.destinations(Phase.READY)
    scopes = {name: destinations[name].scope() if name in destinations else Scope(name) for name in ready}
    counts = _count_states(reader, scopes, limit)

    def having(*states: State) -> list[str]:
        return [name for name in sorted(names) if any(counts[name][state] for state in states)]

    oldest = stats.oldest_due(store, having(State.DUE, State.STALE), reader.visible)
    unknown_names = stats.names_out_of_scopes(store, [scopes[name] for name in having(State.UNHANDLED)])
    stranded = having_stranded_rows(store, having(State.HELD))
    outages = {each.name: each for each in OutboxDestination.objects.using(reader.alias).exclude(last_error="")}
    backlogs = []
    for name in sorted(names):
        outage = outages.get(name) or OutboxDestination(last_error="")
        backlogs.append(
            Backlog(
                destination=name,
                known=name in destinations or name == NO_RECEIVER,
                dispatched=name in destinations and destinations[name].can_deliver,
                counts=counts[name],
                keep_failing=counts[name][_KEEP_FAILING],
                unhandled_names=tuple(unknown_names.get(name, ())),
                has_stranded_rows=name in stranded,
                oldest_due_age=max(reader.now - due, timedelta()) if (due := oldest.get(name)) else None,
                down_since=outage.down_since if name in ready else None,
                untried_outage_since=None if name in ready else outage.down_since,
                last_error=outage.last_error,
            )
        )
    return Overview(reader.alias, reader.now, backlogs)


def _count_states(reader: Reader, scopes: Mapping[str, Scope], limit: int) -> dict[str, dict[str, Count]]:
    """Destination -> state -> rows. No index covers leases, names or attempts, so ready rows are read one by one."""
    now = reader.store.dialect.time_literal(reader.now)
    most_attempts = get_catalog().settings.readiness.max_attempts
    search_limit = max(SEARCH_LIMIT, limit + _ROOM_FOR_CLAIMS)

    def condition(figure: str, destination: str) -> Query:
        if figure == _KEEP_FAILING:
            return stats.all_of(reader.visible, stats.retrying_after(most_attempts, now))
        unknown = [stats.out_of_scope(scopes[destination])] if figure == State.UNHANDLED else []
        return stats.all_of(reader.visible, (State(figure).sql(now), ()), *unknown)

    counts: dict[str, dict[str, Count]] = defaultdict(lambda: defaultdict(lambda: NO_ROWS))

    def count(wanted: Mapping[DueRange, Sequence[str]], most: int) -> None:
        questions = [(times, [condition(each, times.destination) for each in wanted[times]]) for times in wanted]
        for times, (seen, *found) in zip(wanted, stats.count_each(reader.store, questions, most + 1), strict=True):
            for figure, rows in zip(wanted[times], found, strict=True):
                earlier = counts[times.destination][figure]
                total = Count.up_to(limit, earlier.value + rows)
                # Claims take the oldest rows, so there are none beyond those that were read.
                may_be_more = seen > most and figure not in (State.PROCESSING, State.STALE)
                counts[times.destination][figure] = total._replace(capped=total.capped or earlier.capped or may_be_more)

    retries = [State.RETRYING, _KEEP_FAILING]
    come_due = [State.DUE, State.PROCESSING, State.STALE, State.UNHANDLED, *retries]
    count({DueRange(Phase.READY, name, until=reader.now): come_due for name in scopes}, search_limit)
    count({DueRange(Phase.READY, name, after=reader.now): [State.SCHEDULED, *retries] for name in scopes}, search_limit)
    stuck = {Phase.HELD: [State.HELD], Phase.FAILED: [State.FAILED]}
    count(
        {DueRange(phase, name): stuck[phase] for phase in stuck for name in reader.destinations(phase)},
        search_limit if reader.is_restricted else limit,
    )
    return counts
