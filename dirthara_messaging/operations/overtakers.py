"""Rows that were delivered while a replay of their key began or ran. They go again, so the key ends on its latest."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import islice

from ..models import OutboxMessage, OutboxMessageQuerySet
from ..schema import Phase
from ..store import Store, repair

_LANES_AT_A_TIME = 500


def overtaken_lanes(rows: OutboxMessageQuerySet, last_replayed: Mapping[int, int]) -> Iterator[dict[int, int]]:
    """Parts of `last_replayed`, which has a row id for each lane: those lanes in which a later row arrived first."""
    first_arrivals: dict[int, datetime] = {}
    for _, lane, delivered_at in _later(rows.filter(lane__isnull=False), last_replayed):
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


def replay_later_rows(
    store: Store, rows: OutboxMessageQuerySet, destination: str, last_replayed: Mapping[int, int]
) -> list[int]:
    """They are chosen under the lock, or still newer rows could overtake these in turn."""
    with store.transaction():
        repair.stop_lanes(store, destination, last_replayed)
        ids = [row_id for row_id, *_ in _later(rows.filter(lane__in=last_replayed), last_replayed)]
        return repair.replay(store, destination, ids) if ids else []


def _later(rows: OutboxMessageQuerySet, last_replayed: Mapping[int, int]) -> Iterator[tuple[int, int, datetime]]:
    later = rows.filter(id__gt=min(last_replayed.values())).order_by().values_list("id", "lane", "due_at")
    for row_id, lane, delivered_at in later:
        if lane is not None and row_id > last_replayed.get(lane, row_id):
            yield row_id, lane, delivered_at
