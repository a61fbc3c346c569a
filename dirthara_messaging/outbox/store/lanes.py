"""Order per key. A lane is the unfinished rows of one key and destination, by id; its first row is the head.

Rows behind a head that cannot move are held, out of the claim's sight. A head is never held: whoever
removes one wakes the next. Everything here runs under the destination's lock, so no wake-up is lost.
"""

from collections.abc import Collection, Mapping
from itertools import chain

from ...schema import DUE_INDEX, Phase
from .due import Scope, having_rows
from .store import Store

# id, lane, size, and whether a claim may take it along with others: it is due, unclaimed and known.
LaneRow = tuple[int, int, int, bool]


def read_fronts(
    store: Store, scope: Scope, depths: Mapping[int, int], floors: Mapping[int, int], only: str
) -> list[LaneRow]:
    """The first `depth` rows of each lane that meet the SQL condition `only`, by id."""
    columns = f"id, lane, size, phase <> {Phase.FAILED:d} AND claims = 0 AND {scope.takeable(store)} AS free"
    statements = store.dialect.lane_fronts(columns, scope.params, scope.destination, depths, floors, only)
    return sorted(chain.from_iterable(store.rows(sql, params) for sql, params in statements))


def hold(store: Store, ids: Collection[int]) -> None:
    store.run(
        f"UPDATE {store.dialect.table()} SET phase = {Phase.HELD:d}, lease_token = NULL, lease_until = NULL"
        f" WHERE {store.dialect.among(ids)}"
    )


def wake_heads(store: Store, destination: str, lanes: Collection[int], floors: Mapping[int, int]) -> int:
    """Make each lane's head ready if it is held. Return how many were."""
    held = f"FROM {store.dialect.table(DUE_INDEX)} WHERE phase = {Phase.HELD:d} AND destination = %s"
    if not lanes or not having_rows(store, [(held, [destination])])[0]:
        return 0
    statements = store.dialect.lane_fronts("id, phase", (), destination, dict.fromkeys(lanes, 1), floors, "")
    heads = [row[0] for sql, params in statements for row in store.rows(sql, params) if row[1] == Phase.HELD]
    if heads:
        store.run(f"UPDATE {store.dialect.table()} SET phase = {Phase.READY:d} WHERE {store.dialect.among(heads)}")
    return len(heads)
