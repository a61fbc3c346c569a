"""Given the due rows and the fronts of their lanes, decide what a claim takes and what it holds. No SQL."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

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


def lane_depths(candidates: Sequence[Candidate], limit: int) -> Mapping[int, int]:
    """How far to read each lane: its candidates, and a share of the room that the batch has left."""
    counts = Counter([candidate[1] for candidate in candidates if candidate[1] is not None])
    if not counts or len(candidates) == limit:
        return counts
    share = max(0, limit - len(candidates)) // len(counts)
    return {lane: min(count + share, limit) for lane, count in counts.items()}


def choose(
    candidates: Sequence[Candidate],
    fronts: Sequence[LaneRow],
    limit: int,
    avoid: Collection[int],
    busy: Collection[int] = (),
) -> Choice:
    """`busy` lanes have a row under way, which need not be among their fronts."""
    choice = Choice()
    taken, blocked = choice.taken, choice.blocked_lanes
    heads = {row[1]: row[0] for row in reversed(fronts)}
    # A lane's run is its rows up to the first that cannot move.
    runs: defaultdict[int, list[LaneRow]] = defaultdict(list)
    for row in fronts:
        if not row[3] or row[0] in avoid or row[1] in busy:
            blocked.add(row[1])
        elif row[1] not in blocked:
            runs[row[1]].append(row)

    room, passed = MAX_BATCH_BYTES, 0
    for row_id, lane, size, claims, _ in candidates:
        if len(taken) >= limit or room <= 0:
            break
        if claims and (lane is None or (heads[lane] == row_id and lane not in busy)):
            # An abandoned row may be what killed its dispatcher, so it runs alone.
            if not taken:
                taken[row_id], choice.abandoned, room = lane, claims, 0
            break
        passed += 1
        if lane is not None:
            if not (run := runs[lane]):
                continue
            # The candidate stands for its lane, whose next row may be an earlier one.
            row_id, _lane, size, _free = run.pop(0)
        taken[row_id] = lane
        room -= size
    for row_id, lane, size, _free in chain.from_iterable(runs.values()):
        if len(taken) >= limit or room <= 0:
            break
        taken[row_id] = lane
        room -= size

    choice.passed = passed
    if blocked:
        choice.held = [
            row_id
            for row_id, lane, *_ in candidates[:passed]
            if lane in blocked and row_id not in taken and row_id != heads[lane]
        ]
    return choice
