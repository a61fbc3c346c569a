"""Order per key. A lane is the unfinished rows of one key and destination, by id; its first row is the head.

Rows behind a head that cannot move are held, out of the claim's sight. A head is never held: whoever
removes one wakes the next. Holding and waking run under the destination's lock, so no wake-up is lost.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain

from ..schema import DUE_INDEX, Phase
from .due import Scope, having_rows
from .store import Store

# id, lane, size, and whether a claim may take it along with others: it is due, unclaimed and known.
LaneRow = tuple[int, int, int, bool]

# SQL for a row's lane, which is NULL when it takes no part in ordering.
LANE = "CASE WHEN in_order THEN lane END"


def _unfinished(store: Store) -> str:
    # A row that someone marked as delivered by hand still has `in_order` set.
    return f" AND {store.dialect.unindexed(f'phase < {Phase.DELIVERED:d}')}"


def read_fronts(
    store: Store, scope: Scope, depths: Mapping[int, int], floors: Mapping[int, int], only: str
) -> list[LaneRow]:
    """The first `depth` rows of each lane that meet the SQL condition `only`, by id."""
    columns = f"id, lane, size, phase <> {Phase.FAILED:d} AND claims = 0 AND {scope.takeable(store)} AS free"
    only += _unfinished(store)
    statements = store.dialect.lane_fronts(columns, scope.params, scope.destination, depths, floors, only)
    return sorted(chain.from_iterable(store.rows(sql, params) for sql, params in statements))


def hold(store: Store, ids: Collection[int]) -> None:
    store.run(
        f"UPDATE {store.dialect.table()} SET phase = {Phase.HELD:d}, lease_token = NULL, lease_until = NULL"
        f" WHERE {store.dialect.among(ids)}"
    )


def wake(store: Store, ids: Collection[int]) -> int:
    dialect = store.dialect
    return store.run(
        f"UPDATE {dialect.table()} SET phase = {Phase.READY:d}"
        f" WHERE {dialect.among(ids)} AND {dialect.unindexed(f'phase = {Phase.HELD:d}')}"
    )


def select_heads(
    store: Store, destination: str, lanes: Collection[int], floors: Mapping[int, int]
) -> Iterable[tuple[str, list[object]]]:
    """Statements that together read the id, lane and phase of each lane's head."""
    depths = dict.fromkeys(lanes, 1)
    return store.dialect.lane_fronts("id, lane, phase", (), destination, depths, floors, _unfinished(store))


def held_heads(store: Store, destination: str, lanes: Collection[int], floors: Mapping[int, int]) -> dict[int, int]:
    """Row id -> its lane, for each of the lanes' heads that is held."""
    heads = chain.from_iterable(store.rows(*each) for each in select_heads(store, destination, lanes, floors))
    return {row_id: lane for row_id, lane, phase in heads if phase == Phase.HELD}


def wake_heads(store: Store, destination: str, lanes: Collection[int], floors: Mapping[int, int]) -> int:
    """Make each lane's head ready if it is held. Return how many were."""
    held = f"FROM {store.dialect.table(DUE_INDEX)} WHERE phase = {Phase.HELD:d} AND destination = %s"
    if not lanes or not having_rows(store, [(held, [destination])])[0]:
        return 0
    heads = held_heads(store, destination, lanes, floors)
    return wake(store, heads) if heads else 0
