"""Take a batch of due rows under a lease. Every later write to those rows must show the lease's token.

A claim is one transaction: find due rows, let ordering.py choose among them, and lease the chosen ones.
"""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from ..envelope import Envelope, read_headers
from ..schema import Phase
from .bookmarks import ClaimBookmark, LaneBookmarks
from .due import Scope, having_rows
from .ordering import (
    LANE,
    Candidate,
    Choice,
    KeyedClaims,
    LaneRow,
    Lanes,
    choose,
    hold,
    lane_depths,
    lock_unless_busy,
    read_lanes,
)
from .probe import Place, position_before
from .replaced import Replaced, drop_replaced
from .store import Store

# How many due rows a claim reads when it expects them to be blocked.
BLOCKED_ROWS_PER_CLAIM = 2_000
# After a search past the blocked lanes has found nothing, the next one waits this long.
SKIP_BLOCKED_SECONDS = 1.0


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
    # Lane -> its bookmark when the claim was made.
    lane_bookmarks: dict[int, int]


@dataclass(frozen=True)
class _Search:
    # How many rows to take, and how many due rows to read.
    limit: int
    rows_to_read: int
    # A claim that was delivered but is not yet settled. Its rows count as gone.
    after: Claim | None
    # Rows that must not be taken, so that they block their lanes.
    avoid: Collection[int]
    # Due rows that are not worth reading, as an earlier search found them blocked.
    skip_ids: Collection[int] = ()
    skip_lanes: Collection[int] = ()

    @property
    def not_gone(self) -> str:
        # A row that a replay has taken back has no claims, and must go again.
        return f" AND (COALESCE(lease_token, -1) <> {self.after.token} OR claims = 0)" if self.after else ""

    def condition(self, store: Store) -> str:
        terms = [self.not_gone]
        if ids := {*self.avoid, *self.skip_ids}:
            terms.append(f" AND NOT {store.dialect.among(ids)}")
        if self.skip_lanes:
            terms.append(f" AND (NOT in_order OR lane NOT IN ({','.join(map(str, self.skip_lanes))}))")
        return "".join(terms)


def _choose_and_lock(
    store: Store,
    search: _Search,
    candidates: list[Candidate],
    rows: list[LaneRow],
    leased: Collection[int],
    replaced: Replaced,
) -> tuple[Lanes, Choice]:
    """A chosen row that was no candidate is not locked yet. If it is being cancelled, it blocks its lane for now."""
    avoid, locked = {*search.avoid, *replaced.kept}, {candidate[0] for candidate in candidates}
    while True:
        lanes = Lanes(rows, leased, avoid)
        choice = choose(candidates, lanes, search.limit, replaced.lanes)
        if store.dialect.has_one_writer:
            return lanes, choice
        wanted = choice.taken.keys() - locked
        # A cancel may also have emptied the row since it was read.
        locked |= lock_unless_busy(store, wanted, "size > 0 OR replace_key IS NULL")
        if wanted <= locked:
            return lanes, choice
        avoid |= wanted - locked


class Claimer:
    """Makes one worker's claims."""

    def __init__(self, scope: Scope, source: str, worker: str, lease_seconds: float) -> None:
        self.scope = scope
        self.source = source
        self.worker = worker
        self.lease_seconds = lease_seconds
        # Whether the last claim began with rows that it could only hold. More may be due behind them, so claim again.
        self.only_held_rows = False
        # The token of a claim that the worker has settled in full. The next claim need not look up its rows.
        self.settled_token: int | None = None
        self._bookmark = ClaimBookmark()
        self._lane_bookmarks = LaneBookmarks()
        self._expects_keys = False
        self._skip_blocked_at = float("-inf")

    def rewind(self) -> None:
        """Make the next claim a rescan, because rows may have become ready behind the place where the last ended."""
        self._bookmark.position = None

    def claim(self, store: Store, limit: int, *, after: Claim | None = None) -> Claim | None:
        """Up to `limit` rows. `after` is a claim that was delivered but is not yet settled: its rows block no lane."""
        self._bookmark.clear_if_expired()
        return self._claim(store, limit, after, ())

    def probe(self, store: Store, place: Place, avoid: Mapping[int, int | None]) -> Claim | None:
        """One row from that place, or the first row of its key. `avoid` has row ids, each with its lane."""
        self._bookmark.position = position_before(store, self.scope, place, avoid)
        try:
            return self._claim(store, 1, None, avoid)
        finally:
            self.rewind()

    def _claim(self, store: Store, limit: int, after: Claim | None, avoid: Collection[int]) -> Claim | None:
        # Where a search that finds nothing would still lock another destination's row, look without a lock first.
        if store.dialect.locks_past_range and not having_rows(store, [self.scope.due_rows(store)])[0]:
            self.only_held_rows = False
            return None
        self._lane_bookmarks.check_writers(store)
        search = _Search(limit, max(limit, BLOCKED_ROWS_PER_CLAIM) if self.only_held_rows else limit, after, avoid)

        is_rescan = self._bookmark.position is None
        claim, choice = self._search(store, search)
        if not claim and not choice.held and not is_rescan:
            # Before reporting that nothing is due, look behind the bookmark too.
            self.rewind()
            claim, choice = self._search(store, search)

        self.only_held_rows = not claim and bool(choice.held)
        if self.only_held_rows and time.monotonic() > self._skip_blocked_at:
            # Holding a long queue takes many claims, and the rows of other keys behind it need not wait for that.
            claim, _ = self._search(store, replace(search, rows_to_read=limit, skip_lanes=choice.blocked_lanes))
            if not claim:
                self._skip_blocked_at = time.monotonic() + SKIP_BLOCKED_SECONDS
        return claim

    def _search(self, store: Store, search: _Search) -> tuple[Claim | None, Choice]:
        """Each round is a transaction. Only the last one writes, and it is usually the first."""
        while True:
            started = time.monotonic()
            with store.transaction():
                # Keyed rows need the destination's lock. It must come before the rows' locks, or two claims could
                # deadlock. So we guess from the last claim whether it will be needed.
                stored_claims = self._lock_destination(store) if self._expects_keys else None
                candidates = self._candidates(store, search)
                depths = lane_depths(candidates, search.limit)
                if candidates:
                    self._expects_keys = bool(depths)
                if not depths:
                    # No row has a key, so there is no order to keep.
                    choice = choose(candidates, Lanes(), search.limit)
                    return self._apply(store, candidates, choice, started, {}), choice
                if stored_claims is None:
                    # The guess was wrong. Start again, with the lock.
                    continue

                starts = self._lane_bookmarks.starts(candidates)
                replaced = drop_replaced(store, self.scope.destination, depths, starts, search.not_gone)
                if replaced.dropped:
                    # Some of the candidates may be gone.
                    continue

                finished_tokens = (self.settled_token, search.after.token if search.after else None)
                keyed_claims = KeyedClaims(store, stored_claims, finished_tokens)
                rows = read_lanes(store, self.scope, depths, starts, search.not_gone)
                lanes, choice = _choose_and_lock(store, search, candidates, rows, keyed_claims.leased_lanes, replaced)
                self._lane_bookmarks.move(lanes, search.after.ids if search.after else ())
                if choice.taken or choice.held or not (lanes.leased or replaced.lanes):
                    if claim := self._apply(store, candidates, choice, started, starts):
                        keyed_claims.add(store, claim.destination, claim.token, claim.lanes)
                    return claim, choice

            # Each candidate is the head of a lane that another worker is processing, or waits for a row that it
            # replaces. Such rows must stay ready and cannot be held, so skip them and search again.
            skip_ids = [*search.skip_ids, *(row_id for row_id, *_ in candidates)]
            search = replace(search, rows_to_read=max(search.rows_to_read, BLOCKED_ROWS_PER_CLAIM), skip_ids=skip_ids)

    def _lock_destination(self, store: Store) -> str:
        """Returns the destination's `keyed_claims`."""
        columns = f"keyed_claims, replays{store.dialect.generation}"
        keyed_claims, *generation = store.lock_destination(self.scope.destination, columns)
        self._lane_bookmarks.clear_if_changed(generation)
        return str(keyed_claims)

    def _candidates(self, store: Store, search: _Search) -> list[Candidate]:
        """Read and lock the oldest due rows past the bookmark."""
        dialect = store.dialect
        with self._bookmark.searching() as position:
            source, params = self.scope.due_rows(store, position)
            return store.rows(
                f"SELECT id, {LANE}, size, claims, {dialect.time_text('due_at')} {source}{search.condition(store)}"
                f" ORDER BY due_at, id LIMIT {search.rows_to_read}{dialect.skip_locked}",
                params,
            )

    def _apply(
        self, store: Store, candidates: list[Candidate], choice: Choice, started: float, starts: dict[int, int]
    ) -> Claim | None:
        """Hold and lease the chosen rows, and move the bookmark past the candidates that were dealt with."""
        if choice.held:
            hold(store, choice.held)
        if choice.examined and not choice.abandoned:
            row_id, *_, due_at = candidates[choice.examined - 1]
            self._bookmark.position = (datetime.fromisoformat(due_at), row_id)
        else:
            self.rewind()
        return self._lease(store, choice, started, starts) if choice.taken else None

    def _lease(self, store: Store, choice: Choice, started: float, starts: dict[int, int]) -> Claim:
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
            f" {dialect.time_text('created_at')}, attempts, tenant"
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
                tenant,
            )
            for _, message_id, name, version, key, payload, headers, created_at, attempts, tenant in rows
        ]
        ids = [row[0] for row in rows]
        return Claim(destination, token, ids, envelopes, choice.taken, choice.abandoned, started, starts)
