"""A claim's part in replace_key: of the rows of one type and key, only the newest is sent.

Those rows have a lane of their own, so they never run at the same time. A publisher removes the earlier rows that it
can. It cannot remove one that is being sent, or one that it does not see yet. The claim drops those.

A row of such a lane is never held. The row before it may fail or be due much later, and nothing would then wake it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..schema import REPLACE_LANES, Phase
from .ordering import lock_unless_busy, unfinished
from .store import Store

# A lane seldom has more than two rows. A longer one takes several rounds.
_DEPTH = 200


@dataclass
class Replaced:
    # The lanes that belong to a replace_key.
    lanes: set[int] = field(default_factory=set)
    # Rows that must not be sent, but cannot be dropped yet.
    kept: set[int] = field(default_factory=set)
    dropped: int = 0


def drop_replaced(
    store: Store, destination: str, lanes: Collection[int], starts: Mapping[int, int], condition: str
) -> Replaced:
    """Under the destination's lock, delete the rows of these lanes that a later row has replaced."""
    dialect, result, (lowest, highest) = store.dialect, Replaced(), REPLACE_LANES
    if not (depths := {lane: _DEPTH for lane in lanes if lowest <= lane <= highest}):
        return result
    no_lease = f"(lease_until IS NULL OR lease_until <= {dialect.now})"
    columns = f"id, lane, phase, size, {no_lease} AS unleased, replace_key IS NOT NULL AS replaces"
    rows_by_lane = defaultdict(list)
    for sql, params in dialect.select_lanes(columns, (), destination, depths, starts, condition + unfinished(store)):
        for row_id, lane, phase, size, is_unleased, replaces in store.rows(sql, params):
            if replaces:
                rows_by_lane[lane].append((row_id, is_unleased, phase, size))

    droppable: set[int] = set()
    for lane, rows in rows_by_lane.items():
        result.lanes.add(lane)
        rows.sort()
        # A later row that has begun replaces nothing. The earlier one committed late, and its change may be the newer.
        newest = max(
            (row_id for row_id, unleased, phase, _ in rows if unleased and phase != Phase.FAILED), default=None
        )
        for row_id, is_unleased, _, size in rows:
            if newest is not None and row_id < newest:
                # A leased one may be released for a retry before this claim chooses its rows.
                (droppable if is_unleased else result.kept).add(row_id)
            elif not size:
                # What cancel() left of a message. It is needed until the rows before it have gone.
                (droppable if row_id == rows[0][0] else result.kept).add(row_id)
    if locked := lock_unless_busy(store, droppable, f"{no_lease} AND phase < {Phase.DELIVERED:d}"):
        result.dropped = store.run(f"{dialect.delete} WHERE {dialect.among(locked)}")
    result.kept |= droppable - locked
    return result
