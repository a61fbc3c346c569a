"""Which keys are blocked, by which row, and where a row stands in its key's order."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...models import OutboxMessage
from ...schema import Phase
from ...store import stats
from ...store.stats import Stretch
from ...store.walk import Position, Run
from ..overview import NO_ROWS, Count
from .reader import Reader, Row
from .selection import Selection
from .states import situation_of

ROWS_READ = 1_000


class BlockedKey(NamedTuple):
    # The key's first row, which has failed or waits for a retry.
    head: Row
    behind: Count


def blocked_keys(reader: Reader, limit: int = 8) -> tuple[list[BlockedKey], Count]:
    """Up to `limit` keys, those with the longest queues first, and how many there are in all."""
    runs = reader.runs(Selection(reader.alias, "blocking"))
    candidates = _heads_of_longest_queues(reader, limit) + reader.page(runs, limit, reach=ROWS_READ).ids
    rows = reader.load(dict.fromkeys(candidates))
    heads = [row for row in rows if situation_of(row, row.seen_at) in ("failed", "retrying")][:limit]
    keys = [
        BlockedKey(row, reader.count([_lane(reader, row)], Position(None, row.pk), limit=ROWS_READ)) for row in heads
    ]
    total = reader.count(runs, limit=ROWS_READ)
    return sorted(keys, key=lambda key: -key.behind.value), total._replace(value=max(total.value, len(keys)))


def _heads_of_longest_queues(reader: Reader, limit: int) -> list[int]:
    held: Counter[tuple[str, int]] = Counter()
    for destination in reader.destinations[Phase.HELD]:
        lanes = stats.rows_by_lane(reader.store, Stretch(Phase.HELD, destination), ROWS_READ)
        held.update({(destination, lane): count for lane, count in lanes.items()})
    queues = [Run.of_lane(reader.store, lane, destination) for (destination, lane), _ in held.most_common(limit)]
    return [row_id for queue in queues for row_id in reader.page([queue], 1).ids]


class Place(NamedTuple):
    # The first of the rows ahead.
    waits_for: Sequence[Row] = ()
    ahead: Count = NO_ROWS
    behind: Count = NO_ROWS


def place_in_key(reader: Reader, row: OutboxMessage, limit: int = 10) -> Place:
    if not row.in_order:
        return Place()
    lane, here = [_lane(reader, row)], Position(None, row.pk)
    first = [row_id for row_id in reader.page(lane, limit).ids if row_id < row.pk]
    return Place(reader.load(first), reader.count(lane, here, backwards=True), reader.count(lane, here))


def _lane(reader: Reader, row: OutboxMessage) -> Run:
    return Run.of_lane(reader.store, row.lane or 0, row.destination)
