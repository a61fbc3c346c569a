"""Pick the row that tests whether a destination is back after an outage."""

import random
from collections.abc import Mapping
from datetime import datetime
from enum import Enum, auto

from .due import Position, Scope
from .ordering import LANE
from .stats import reading
from .store import Store

_WINDOW = 2_000


class Place(Enum):
    OLDEST = auto()
    NEWEST = auto()
    # Any of the oldest rows, for when the receiver refuses both the oldest and the newest.
    ANY = auto()


def position_before(store: Store, scope: Scope, place: Place, avoid: Mapping[int, int | None]) -> Position | None:
    """Where a claim must start to find a row at that place. `avoid` has row ids, each with its lane."""
    source, params = scope.due_rows(store)
    order = "due_at DESC, id DESC" if place is Place.NEWEST else "due_at, id"
    with reading(store):
        rows = store.rows(
            f"SELECT id, {LANE}, {store.dialect.time_text('due_at')} {source} ORDER BY {order} LIMIT {_WINDOW}", params
        )
    lanes = set(avoid.values()) - {None}
    rows = [row for row in rows if row[0] not in avoid and row[1] not in lanes]
    if not rows:
        return None
    row_id, _, due_at = random.choice(rows) if place is Place.ANY else rows[0]
    return datetime.fromisoformat(due_at), row_id - 1
