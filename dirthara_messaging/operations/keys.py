"""Which keys are blocked, by which row, and where a row stands in its key's order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..models import OutboxMessage
from ..schema import Phase
from ..store import stats
from ..store.states import State
from ..store.stats import DueRange
from ..store.together import rows_of_each
from ..store.walk import IndexRange
from .reader import NO_ROWS, SEARCH_LIMIT, Count, Reader, Row
from .selection import Selection

# The rows of one key or chain lie scattered through the table, so each may cost a read from disk.
KEY_COUNT_LIMIT = 1_000
# A long queue may be moving, so more are looked at than are shown.
_QUEUES_CHECKED = 200
_BLOCKING = Selection(states=[State.BLOCKING])


class BlockedKey(NamedTuple):
    # The key's first row, which has failed or is being retried.
    head: Row
    behind: Count


def blocked_keys(reader: Reader, limit: int) -> tuple[list[BlockedKey], Count]:
    """Up to `limit` keys, those with the longest queues first, and how many rows block a key in all."""
    heads: dict[tuple[str, int | None], Row] = {}
    for row in _heads_of_longest_queues(reader) + reader.first(_BLOCKING, limit):
        if len(heads) < limit and State.BLOCKING.includes(row):
            heads.setdefault((row.destination, row.lane), row)
    keys = [BlockedKey(row, reader.count(_behind(row), KEY_COUNT_LIMIT)) for row in heads.values()]
    total = reader.count(_BLOCKING)
    return sorted(keys, key=lambda key: -key.behind.value), total._replace(value=max(total.value, len(keys)))


def _heads_of_longest_queues(reader: Reader) -> list[Row]:
    store = reader.store
    held: Counter[tuple[int, str]] = Counter()
    for destination in reader.destinations(Phase.HELD):
        lanes = stats.rows_by_lane(store, DueRange(Phase.HELD, destination), reader.visible, SEARCH_LIMIT)
        held.update({(lane, destination): count for lane, count in lanes.items()})
    queues = [IndexRange.of_lane(store, *queue) for queue, _ in held.most_common(_QUEUES_CHECKED)]
    firsts = rows_of_each(store, [queue.select(store, "id", None, False, 1) for queue in queues])
    return reader.load([row_id for rows in firsts for _, row_id in rows])


class Place(NamedTuple):
    # The first of the rows ahead.
    waits_for: Sequence[Row] = ()
    ahead: Count = NO_ROWS
    behind: Count = NO_ROWS


def place_in_key(reader: Reader, row: OutboxMessage, limit: int = 10) -> Place:
    if not row.in_order:
        return Place()
    ahead = replace(_lane(row), ahead_of=row.pk)
    return Place(reader.first(ahead, limit), reader.count(ahead), reader.count(_behind(row)))


def _behind(row: OutboxMessage) -> Selection:
    return replace(_lane(row), behind=row.pk)


def _lane(row: OutboxMessage) -> Selection:
    return Selection(lanes=[row.lane or 0], destinations=[row.destination])
