"""Why a destination is stuck: its errors, and the keys that they block. Read from a bounded sample of rows."""

from collections import Counter
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from ...models import OutboxMessage
from ...schema import Phase
from ..store import Store, survey, walk
from ..store.survey import Stretch
from ..store.walk import Position, Run
from .overview import COUNT_LIMIT, Count

SAMPLE_ROWS = 1_000
MOST_SHOWN = 10


class ErrorGroup(NamedTuple):
    # "failed" or "retrying"
    state: str
    error: str
    rows: int


class BlockedKey(NamedTuple):
    key: str
    # The row that blocks it.
    message_id: str
    state: str
    behind: Count


class Diagnosis(NamedTuple):
    """The largest groups, and the keys with the longest queues."""

    errors: list[ErrorGroup]
    blocked: list[BlockedKey]
    blocked_count: Count


class _Troubled(NamedTuple):
    id: int
    state: str
    error: str
    # None unless it has a place in a key's order.
    lane: int | None
    key: str
    message_id: str


def diagnose(store: Store, destination: str, now: datetime) -> Diagnosis:
    with survey.reading(store):
        failed = _sample(store, "failed", Stretch(Phase.FAILED, destination))
        retrying = _sample(store, "retrying", Stretch(Phase.READY, destination, after=now))
        held = survey.rows_by_lane(store, Stretch(Phase.HELD, destination), SAMPLE_ROWS)
        heads = {row.lane: row for row in sorted(failed + retrying, reverse=True) if row.lane is not None}
        blocked = [
            BlockedKey(head.key, head.message_id, head.state, _behind(store, destination, lane, head.id))
            for lane, head in sorted(heads.items(), key=lambda each: (-held.get(each[0], 0), each[1].id))[:MOST_SHOWN]
        ]
    groups = Counter((row.state, row.error) for row in failed + retrying)
    return Diagnosis(
        [ErrorGroup(*group, rows) for group, rows in groups.most_common(MOST_SHOWN)],
        sorted(blocked, key=lambda key: -key.behind.value),
        Count(len(heads), SAMPLE_ROWS in (len(failed), len(retrying))),
    )


def _sample(store: Store, state: str, stretch: Stretch) -> list[_Troubled]:
    """The latest failures, or the next retries."""
    dialect = store.dialect
    run = Run.of_stretch(store, stretch)._replace(wanted=("TRUE" if state == "failed" else "attempts > 0", ()))
    columns = ["SUBSTR(last_error, 1, 201)", "CASE WHEN in_order THEN lane END", dialect.key, dialect.message_id]
    steps = islice(walk.walk(store, [run], backwards=state == "failed", columns=columns), SAMPLE_ROWS)
    return [
        _Troubled(step.position.id, state, step.values[0].partition("\n")[0], *step.values[1:])
        for step in steps
        if step.wanted
    ]


def _behind(store: Store, destination: str, lane: int, head: int) -> Count:
    return Count(*walk.count(store, [Run.of_lane(store, lane, destination)], COUNT_LIMIT, Position(None, head)))


def waits_for(row: OutboxMessage) -> str | None:
    """The message id of the first unfinished row of its key, unless that is the row itself."""
    if not row.in_order or row.lane is None or row._state.db is None:
        return None
    store = Store.using(row._state.db)
    with survey.reading(store):
        lane = Run.of_lane(store, row.lane, row.destination)
        head = next(walk.walk(store, [lane], columns=[store.dialect.message_id]), None)
    return head.values[0] if head and head.position.id < row.id else None
