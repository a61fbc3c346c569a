"""Deliver the rows of one key in order, and one batch at a time.

A lane is the unfinished rows of one key and destination, by id. Its first row is the head. A claim takes rows from the
head on, and stops at the first row that is failed, leased or not yet due. The rows behind that one are held, so that
later claims do not see them. A head is never held: whoever removes one wakes the next.

Holding and waking both run under the destination's lock, so no wake-up is lost. Nothing waits for a row under that
lock, because a project's open transaction may be cancelling the row.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from ..schema import DESTINATION_TABLE, DUE_INDEX, Phase
from .due import Scope, having_rows
from .store import Store
from .together import Query

# SQL for a row's lane, which is NULL when the row takes no part in ordering.
LANE = "CASE WHEN in_order THEN lane END"
MAX_BATCH_BYTES = 8_000_000
_WAKE_TRIES = 10

# A due row that a claim has found and locked: id, lane, size, count of unsettled claims, due_at.
Candidate = tuple[int, int | None, int, int, str]
# One of a lane's first rows: id, lane, size, and whether it may join a batch (it is due, unclaimed and known).
LaneRow = tuple[int, int, int, bool]

_decode_claims = msgspec.json.Decoder(dict[int, list[int]]).decode


class KeyedClaims:
    """The unsettled claims that have keyed rows. Use it under the destination's lock.

    A lane's first rows usually show that a worker has the key. They do not when a replay or a late commit has put rows
    ahead of the leased one. No index covers leases, so each claim also lists its keyed rows in the destination's row.
    """

    def __init__(self, store: Store, stored: str, finished_tokens: Collection[int | None]) -> None:
        """`stored` is the destination's `keyed_claims`. The claims that were settled since are dropped from it."""
        listed = {token: ids for token, ids in _decode_claims(stored or "{}").items() if token not in finished_tokens}
        self.leased_lanes: set[int] = set()
        self._ids_by_token: dict[int, list[int]] = {}
        if not listed:
            return
        dialect = store.dialect
        for token, lane, is_leased in store.rows(
            f"SELECT lease_token, lane, lease_until > {dialect.now} FROM {dialect.table()}"
            f" WHERE {dialect.among(set(chain.from_iterable(listed.values())))} AND lease_token IS NOT NULL"
        ):
            if token in listed:
                self._ids_by_token[token] = listed[token]
                if is_leased:
                    self.leased_lanes.add(lane)

    def add(self, store: Store, destination: str, token: int, lanes: Mapping[int, int | None]) -> None:
        """`lanes` has the new claim's row ids, each with its lane."""
        if keyed := [row_id for row_id, lane in lanes.items() if lane is not None]:
            stored = msgspec.json.encode(self._ids_by_token | {token: keyed}).decode()
            store.run(f"UPDATE {DESTINATION_TABLE} SET keyed_claims = %s WHERE name = %s", [stored, destination])


def listed_ids(keyed_claims: str) -> set[int]:
    """The ids of all rows in a destination's `keyed_claims`."""
    return set(chain.from_iterable(_decode_claims(keyed_claims or "{}").values()))


def lane_depths(candidates: Sequence[Candidate], limit: int) -> Mapping[int, int]:
    """How many rows to read of each lane: one for each of its candidates, and a share of the batch's spare room."""
    counts = Counter([lane for _, lane, _, _, _ in candidates if lane is not None])
    if not counts or len(candidates) == limit:
        return counts
    share = max(0, limit - len(candidates)) // len(counts)
    return {lane: min(count + share, limit) for lane, count in counts.items()}


def read_lanes(
    store: Store, scope: Scope, depths: Mapping[int, int], starts: Mapping[int, int], condition: str
) -> list[LaneRow]:
    """The first `depth` rows of each lane that meet the SQL `condition`, by id."""
    columns = f"id, lane, size, phase <> {Phase.FAILED:d} AND claims = 0 AND {scope.takeable(store)} AS free"
    condition += unfinished(store)
    statements = store.dialect.select_lanes(columns, scope.params, scope.destination, depths, starts, condition)
    return sorted(chain.from_iterable(store.rows(sql, params) for sql, params in statements))


class Lanes:
    """What the first rows of some lanes allow a claim to take."""

    def __init__(self, rows: Sequence[LaneRow] = (), leased: Collection[int] = (), avoid: Collection[int] = ()) -> None:
        """Another claim is working on the `leased` lanes. `avoid` has the ids of rows that must not be taken."""
        self.rows, self.leased = rows, leased
        # Lane -> the id of its first row.
        self.heads = {lane: row_id for row_id, lane, _, _ in reversed(rows)}
        # The lanes with a row that cannot be taken, and each lane's rows before the first such row.
        self.blocked: set[int] = set()
        self.free_rows: defaultdict[int, list[LaneRow]] = defaultdict(list)
        for row in rows:
            row_id, lane, _, is_free = row
            if not is_free or row_id in avoid or lane in leased:
                self.blocked.add(lane)
            elif lane not in self.blocked:
                self.free_rows[lane].append(row)


@dataclass
class Choice:
    # Row id -> its lane.
    taken: dict[int, int | None] = field(default_factory=dict)
    held: list[int] = field(default_factory=list)
    blocked_lanes: set[int] = field(default_factory=set)
    # How many of the candidates were dealt with. The next claim starts after them.
    examined: int = 0
    # If a dispatcher died holding the one row that is taken: that row's count of unsettled claims.
    abandoned: int = 0


def choose(candidates: Sequence[Candidate], lanes: Lanes, limit: int, never_held: Collection[int] = ()) -> Choice:
    """Decide which rows a claim takes and which it holds. This uses up the lanes' free rows.

    The rows of the lanes in `never_held` stay ready when they are blocked.
    """
    choice = Choice(blocked_lanes=lanes.blocked)
    taken, bytes_left = choice.taken, MAX_BATCH_BYTES
    for row_id, lane, size, claims, _ in candidates:
        if len(taken) >= limit or bytes_left <= 0:
            break
        if claims and (lane is None or (lanes.heads[lane] == row_id and lane not in lanes.leased)):
            # An abandoned row may be what killed its dispatcher, so it runs alone.
            if not taken:
                taken[row_id], choice.abandoned, bytes_left = lane, claims, 0
            break
        choice.examined += 1
        if lane is not None:
            if not (free_rows := lanes.free_rows[lane]):
                continue
            # It is this lane's turn, but the lane's next row may be an earlier one than the candidate.
            row_id, _lane, size, _is_free = free_rows.pop(0)
        taken[row_id] = lane
        bytes_left -= size

    # Fill the batch with further rows of the same lanes, which may be held and so were no candidates.
    for row_id, lane, size, _is_free in chain.from_iterable(lanes.free_rows.values()):
        if len(taken) >= limit or bytes_left <= 0:
            break
        taken[row_id] = lane
        bytes_left -= size

    if lanes.blocked:
        choice.held = [
            row_id
            for row_id, lane, *_ in candidates[: choice.examined]
            if lane in lanes.blocked and lane not in never_held and row_id not in taken and row_id != lanes.heads[lane]
        ]
    return choice


def hold(store: Store, ids: Collection[int]) -> None:
    store.run(
        f"UPDATE {store.dialect.table()} SET phase = {Phase.HELD:d}, lease_token = NULL, lease_until = NULL"
        f" WHERE {store.dialect.among(ids)}"
    )


def held_rows(store: Store, destination: str) -> Query:
    return f"FROM {store.dialect.table(DUE_INDEX)} WHERE phase = {Phase.HELD:d} AND destination = %s", [destination]


def lock_unless_busy(store: Store, ids: Collection[int], condition: str = "TRUE") -> set[int]:
    """Lock those of the rows that meet the condition and that nobody else has locked, and return their ids."""
    dialect = store.dialect
    if not ids:
        return set()
    where = f"{dialect.among(ids)} AND {dialect.unindexed(condition)}"
    return set(store.column(f"SELECT id FROM {dialect.table()} WHERE {where}{dialect.skip_locked}"))


def wake(store: Store, ids: Collection[int]) -> int:
    """A row that is being cancelled is left. Its commit wakes the next row, and after a rollback stranded.py does."""
    dialect, is_held = store.dialect, f"phase = {Phase.HELD:d}"
    locked = lock_unless_busy(store, ids, is_held)
    # A claim that found no keyed row may have locked one in passing, for a moment.
    for _ in range(_WAKE_TRIES):
        if len(locked) < len(ids):
            time.sleep(0.005)
            locked |= lock_unless_busy(store, set(ids) - locked, is_held)
    if not locked:
        return 0
    return store.run(f"UPDATE {dialect.table()} SET phase = {Phase.READY:d} WHERE {dialect.among(locked)}")


def wake_heads(store: Store, destination: str, lanes: Collection[int], starts: Mapping[int, int]) -> int:
    """Make each lane's head ready if it is held. Return how many were."""
    if not lanes or not having_rows(store, [held_rows(store, destination)])[0]:
        return 0
    ids = [row_id for row_id, _, phase in read_heads(store, destination, lanes, starts) if phase == Phase.HELD]
    return wake(store, ids) if ids else 0


def read_heads(
    store: Store, destination: str, lanes: Collection[int], starts: Mapping[int, int]
) -> list[tuple[int, int, int]]:
    """The id, lane and phase of each lane's head."""
    return [head for sql, params in select_heads(store, destination, lanes, starts) for head in store.rows(sql, params)]


def select_heads(
    store: Store, destination: str, lanes: Collection[int], starts: Mapping[int, int]
) -> Iterable[tuple[str, list[object]]]:
    """The statements of read_heads(), for a caller that sends those of many destinations together."""
    depths = dict.fromkeys(lanes, 1)
    return store.dialect.select_lanes("id, lane, phase", (), destination, depths, starts, unfinished(store))


def unfinished(store: Store) -> str:
    # A row that someone marked as delivered by hand still has `in_order` set.
    return f" AND {store.dialect.unindexed(f'phase < {Phase.DELIVERED:d}')}"
