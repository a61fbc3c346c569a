"""Take a batch of due rows under a lease. The lease's token fences every later write."""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from ..envelope import Envelope, read_headers
from ..schema import Phase
from . import lanes
from .busy import Busy
from .choice import Candidate, Choice, choose, lane_depths
from .due import Position, Scope, having_rows
from .floors import Floors
from .probe import Place, position_before
from .store import Store

RESCAN_SECONDS = 1.0
# An old snapshot makes each rescan longer than the last, so they are kept to this share of the time.
RESCAN_SHARE = 0.05
MAX_RESCAN_SECONDS = 30.0
# How many rows of blocked lanes one claim may hold.
HOLD_WINDOW = 2_000


@dataclass
class Claim:
    destination: str
    token: int
    ids: list[int]
    envelopes: list[Envelope]
    # Row id -> its lane, or None.
    lanes: dict[int, int | None]
    abandoned: int
    # On the monotonic clock: no later than the moment at which the lease began.
    leased_at: float
    # Lane -> its floor when the claim was made.
    floors: dict[int, int]


class _Wish(NamedTuple):
    limit: int
    # How many due rows to look at, and a further SQL condition on them.
    window: int
    only: str
    avoid: Collection[int]
    # An SQL condition that leaves out rows which are as good as gone.
    remaining: str
    # The claim that has those rows.
    after: Claim | None


class Claimer:
    """Claims for one worker.

    Each claim resumes where the last ended, because an old snapshot keeps dead index entries alive on
    PostgreSQL. Rows that appear behind that position are found by a rescan from the scope's horizon, made about each
    second and before the claimer reports that nothing is due.
    """

    def __init__(self, scope: Scope, source: str, worker: str, lease_seconds: float) -> None:
        self.scope = scope
        self.source = source
        self.worker = worker
        self.lease_seconds = lease_seconds
        self._position: Position | None = None
        self._rescan_at = self._looked_past_at = float("-inf")
        self._expect_keys = False
        self._floors = Floors()
        # Whether the last claim, though empty, held rows and so may have uncovered others.
        self.made_way = False

    def rewind(self) -> None:
        self._position = None

    def claim(
        self,
        store: Store,
        limit: int,
        *,
        avoid: Collection[int] = (),
        after: Claim | None = None,
    ) -> Claim | None:
        """Up to `limit` rows, none of those to `avoid`.

        `after` is a claim whose rows have all arrived, though it is not yet settled: they block no lane.
        """
        if store.dialect.locks_past_range and not having_rows(store, [self.scope.due_rows(store)])[0]:
            self.made_way = False
            return None
        now = time.monotonic()
        if now > self._rescan_at:
            self.rewind()
        # A row that a replay has taken back has no claims, and is not gone.
        remaining = f" AND (COALESCE(lease_token, -1) <> {after.token} OR claims = 0)" if after else ""
        only = remaining + (f" AND NOT {store.dialect.among(avoid)}" if avoid else "")
        window = max(limit, HOLD_WINDOW) if self.made_way else limit
        wish = _Wish(limit, window, only, avoid, remaining, after)
        self._floors.prove(store)
        resumed = self._position is not None
        claim, choice = self._try(store, wish)
        if not claim and not choice.held and resumed:
            self.rewind()
            claim, choice = self._try(store, wish)
        self.made_way = not claim and bool(choice.held)
        if self.made_way and now - self._looked_past_at > RESCAN_SECONDS:
            # Holding a long queue takes a while, and the rows of other keys behind it need not wait.
            only += f" AND (NOT in_order OR lane NOT IN ({','.join(map(str, choice.blocked_lanes))}))"
            claim, _ = self._try(store, wish._replace(window=limit, only=only))
            self._looked_past_at = float("-inf") if claim else time.monotonic()
        return claim

    def probe(self, store: Store, place: Place, avoid: Mapping[int, int | None]) -> Claim | None:
        """One row from that place, or the first row of its key. `avoid` has row ids, each with its lane."""
        self._position, self._rescan_at = position_before(store, self.scope, place, avoid), float("inf")
        try:
            return self.claim(store, 1, avoid=avoid)
        finally:
            self._rescan_at = float("-inf")

    def _try(self, store: Store, wish: _Wish) -> tuple[Claim | None, Choice]:
        started = time.monotonic()
        with store.transaction():
            # The lock must come before the row locks, or two claims could wait for each other.
            locked = self._expect_keys
            listed = self._lock(store) if locked else ""
            candidates = self._candidates(store, wish.window, wish.only)
            depths = lane_depths(candidates, wish.limit)
            if candidates:
                self._expect_keys = bool(depths)
            if locked or not depths:
                busy = Busy(store, listed if depths else "", wish.after.token if wish.after else None)
                fronts, floors = self._fronts(store, candidates, depths, wish) if depths else ([], {})
                choice = choose(candidates, fronts, wish.limit, wish.avoid, busy.lanes)
                if candidates and not choice.taken and not choice.held and busy.lanes:
                    # These are heads that wait, and a head cannot be held out of sight.
                    waiting = store.dialect.among([candidate[0] for candidate in candidates])
                    wish = wish._replace(window=max(wish.window, HOLD_WINDOW), only=f"{wish.only} AND NOT {waiting}")
                else:
                    if choice.held:
                        lanes.hold(store, choice.held)
                    self._advance(store, candidates, choice)
                    claim = self._lease(store, choice, started, floors) if choice.taken else None
                    if claim and depths:
                        busy.add(store, claim.destination, claim.token, claim.lanes)
                    return claim, choice
        return self._try(store, wish)

    def _lock(self, store: Store) -> str:
        listed, *era = store.lock_destination(self.scope.destination, f"keyed_claims, replays{store.dialect.era}")
        self._floors.enter(era)
        return str(listed)

    def _candidates(self, store: Store, window: int, only: str) -> list[Candidate]:
        source, params = self.scope.due_rows(store, self._position)
        started = time.monotonic()
        candidates = store.rows(
            f"SELECT id, {lanes.LANE}, size, claims, {store.dialect.time_text('due_at')}"
            f" {source}{only} ORDER BY due_at, id LIMIT {window}{store.dialect.skip_locked}",
            params,
        )
        if not self._position:
            ended = time.monotonic()
            self._rescan_at = ended + max(RESCAN_SECONDS, min((ended - started) / RESCAN_SHARE, MAX_RESCAN_SECONDS))
        return candidates

    def _fronts(
        self, store: Store, candidates: list[Candidate], depths: Mapping[int, int], wish: _Wish
    ) -> tuple[list[lanes.LaneRow], dict[int, int]]:
        floors = self._floors.under(candidates)
        fronts = lanes.read_fronts(store, self.scope, depths, floors, wish.remaining)
        self._floors.lift(fronts, wish.after.ids if wish.after else ())
        return fronts, floors

    def _advance(self, store: Store, candidates: list[Candidate], choice: Choice) -> None:
        if choice.abandoned or not choice.passed:
            self.rewind()
            return
        row_id, *_, due_at = candidates[choice.passed - 1]
        self._position = (datetime.fromisoformat(due_at), row_id)

    def _lease(self, store: Store, choice: Choice, started: float, floors: dict[int, int]) -> Claim:
        dialect, destination, source = store.dialect, self.scope.destination, self.source
        token = secrets.randbits(63)
        chosen = f"WHERE {dialect.among(choice.taken)}"
        # Only a keyed row can have been held. SQLite rewrites an index for any column that is named, changed or not.
        ready = "" if set(choice.taken.values()) == {None} else f"phase = {Phase.READY:d}, "
        update = (
            f"UPDATE {dialect.table()} SET {ready}lease_token = {token}, claims = claims + 1,"
            f" lease_until = {dialect.later(dialect.now)}, worker = %s {chosen}"
        )
        columns = (
            f"id, {dialect.message_id}, name, version, {dialect.key}, payload, headers,"
            f" {dialect.time_text('created_at')}, attempts"
        )
        if dialect.has_returning:
            rows = store.rows(f"{update} RETURNING {columns}", [self.lease_seconds, self.worker])
        else:
            store.run(update, [self.lease_seconds, self.worker])
            rows = store.rows(f"SELECT {columns} FROM {dialect.table()} {chosen}")
        rows.sort()
        envelopes = [
            Envelope(
                message_id,
                source,
                name,
                version,
                key,
                payload.encode(),
                read_headers(headers) if headers else {},
                datetime.fromisoformat(created_at),
                attempts + 1,
                destination,
            )
            for _, message_id, name, version, key, payload, headers, created_at, attempts in rows
        ]
        ids = [row[0] for row in rows]
        return Claim(destination, token, ids, envelopes, choice.taken, choice.abandoned, started, floors)
