"""Arrange a claim's rows into handler calls, so that each key's rows are handled in their order."""

from collections.abc import Collection, Sequence

from ..store.claim import Claim
from .handling import Handling

# A call's rows, by their index in the claim.
Call = tuple[Handling, list[int]]


def surplus(claim: Claim, handlings: Sequence[Handling], count: int) -> set[int]:
    """The rows after the first `count` that go into no list, and the rows that must wait for those."""
    rows: set[int] = set()
    lanes: set[int | None] = set()
    for index in range(count, len(claim.ids)):
        lane = claim.lanes[claim.ids[index]]
        if not handlings[index].list_size or (lane is not None and lane in lanes):
            rows.add(index)
            lanes.add(lane)
    return rows


def arrange(claim: Claim, handlings: Sequence[Handling], left_out: Collection[int] = ()) -> list[Call]:
    """The calls, in the order in which they must run. `handlings` has one for each row.

    A row joins the latest list of its handlers and tenant, unless a later call has an earlier row of its key.
    """
    calls: list[Call] = []
    # Positions in `calls`: the latest list for each group of rows, and the latest call with a row of each lane.
    lists: dict[object, int] = {}
    lanes: dict[int | None, int] = {}
    for index, (row_id, envelope, handling) in enumerate(zip(claim.ids, claim.envelopes, handlings, strict=True)):
        if index in left_out:
            continue
        lane, position = claim.lanes[row_id], len(calls)
        if handling.list_size:
            group = (handling.handlers, envelope.tenant)
            # Several handlers take turns with the whole list. The first must not get a key's second row before the
            # others have had its first, so such a list has one row of each key.
            earliest = lanes[lane] + (len(handling.handlers) > 1) if lane in lanes else 0
            latest = lists.get(group, -1)
            if latest >= earliest and len(calls[latest][1]) < handling.list_size:
                position = latest
            lists[group] = position
        if position == len(calls):
            calls.append((handling, []))
        calls[position][1].append(index)
        if lane is not None:
            lanes[lane] = position
    return calls
