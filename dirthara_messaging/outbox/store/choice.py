"""Given the due rows and the fronts of their lanes, decide what a claim takes and what it holds. No SQL."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from .lanes import LaneRow

# id, lane (None when it takes no part in ordering), size, claims, due_at
Candidate = tuple[int, int | None, int, int, str]

MAX_BATCH_BYTES = 8_000_000


@dataclass
class Choice:
    # Row id -> its lane.
    taken: dict[int, int | None] = field(default_factory=dict)
    held: list[int] = field(default_factory=list)
    blocked_lanes: set[int] = field(default_factory=set)
    # How many candidates were dealt with; the next claim resumes after them.
    passed: int = 0
    # Unsettled claims of the one row taken, when a dispatcher died holding it.
    abandoned: int = 0


def lane_depths(candidates: Sequence[Candidate], limit: int) -> dict[int, int]:
    """How far to read each lane: its candidates, and a share of the room that the batch has left."""
    counts = Counter(candidate[1] for candidate in candidates if candidate[1] is not None)
    share = max(0, limit - len(candidates)) // len(counts) if counts else 0
    return {lane: min(count + share, limit) for lane, count in counts.items()}


def choose(
    candidates: Sequence[Candidate], fronts: Mapping[int, list[LaneRow]], limit: int, avoid: Collection[int]
) -> Choice:
    choice = Choice()
    taken = choice.taken
    runs = {}
    for number, front in fronts.items():
        run = list(takewhile(lambda row: row.takeable and not row.claims and row.id not in avoid, front))
        runs[number] = iter(run)
        if len(run) < len(front):
            choice.blocked_lanes.add(number)

    room = MAX_BATCH_BYTES
    for row_id, lane, size, claims, _ in candidates:
        if len(taken) >= limit or room <= 0:
            break
        if claims and (lane is None or fronts[lane][0].id == row_id):
            # An abandoned row may be what killed its dispatcher, so it runs alone.
            if not taken:
                taken[row_id], choice.abandoned, room = lane, claims, 0
            break
        choice.passed += 1
        if lane is None:
            taken[row_id] = None
            room -= size
        elif row := next(runs[lane], None):
            # The candidate stands for its lane, whose next row may be an earlier one.
            taken[row.id] = lane
            room -= row.size
    for number, rest in runs.items():
        for row in rest:
            if len(taken) >= limit or room <= 0:
                break
            taken[row.id] = number
            room -= row.size

    if choice.blocked_lanes:
        choice.held = [
            row_id
            for row_id, lane, *_ in candidates[: choice.passed]
            if lane in choice.blocked_lanes and row_id not in taken and row_id != fronts[lane][0].id
        ]
    return choice
