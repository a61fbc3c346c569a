"""An overtaker is a later row of a key that was delivered before the key's replayed rows were.

A replay sends it again too, so that the key ends on its latest message.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import islice

from ..models import OutboxMessage, OutboxMessageQuerySet
from ..schema import Phase
from ..store import Store, repair
from . import batches

_LANES_AT_A_TIME = 500


def overtaken_lanes(rows: OutboxMessageQuerySet, last_replayed: Mapping[int, int]) -> Iterator[dict[int, int]]:
    """`last_replayed` has a row id for each lane. Yield those of its items that have an overtaker, some at a time."""
    if not last_replayed:
        return
    first_arrivals: dict[int, datetime] = {}
    after = rows.filter(lane__isnull=False, id__gt=min(last_replayed.values())).order_by()
    later: Iterable[tuple[int, int | None, datetime]] = after.values_list("id", "lane", "due_at")
    for row_id, lane, delivered_at in later:
        if lane is not None and row_id > last_replayed.get(lane, row_id):
            first_arrivals[lane] = min(delivered_at, first_arrivals.get(lane, delivered_at))
    lanes = iter(first_arrivals)
    while ids := [last_replayed[lane] for lane in islice(lanes, _LANES_AT_A_TIME)]:
        replayed = OutboxMessage.objects.using(rows.db).filter(id__in=ids).values_list("id", "lane", "phase", "due_at")
        if overtaken := {
            lane: row_id
            for row_id, lane, phase, delivered_at in replayed
            if lane is not None and (phase != Phase.DELIVERED or delivered_at > first_arrivals[lane])
        }:
            yield overtaken


def lock_later_rows(
    store: Store, rows: OutboxMessageQuerySet, destination: str, last_replayed: Mapping[int, int]
) -> list[batches.Row]:
    """Inside a transaction. The rows are read after their lanes have stopped, or newer rows could overtake them too."""
    repair.stop_lanes(store, destination, last_replayed)
    later = batches.read(rows.filter(lane__in=last_replayed, id__gt=min(last_replayed.values())).order_by())
    return sorted(row for row in later if row.lane is not None and row.id > last_replayed[row.lane])
