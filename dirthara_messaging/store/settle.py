"""What the holder of a claim may write. Each statement is fenced by the claim's token."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..exceptions import ConnectionLost, dotted
from ..schema import Phase
from .claim import Claim
from .on_failed import write_copies
from .ordering import wake_heads
from .prune import without_contents
from .store import Store

NO_LEASE = "lease_token = NULL, lease_until = NULL"
# Added to a row's count of claims while it is all that its dispatcher runs. Only then does a crash point at it.
RAN_ALONE = 1_000

# A replay takes a leased row back by setting its count of claims to zero. The row must then go again.
_NOT_TAKEN_BACK = "claims > 0"
# A count that only ever says "many" must not overflow its column.
_ONE_MORE_ATTEMPT = (
    f"attempts = attempts + CASE WHEN attempts < 2000000000 AND phase <> {Phase.DELIVERED:d} THEN 1 ELSE 0 END"
)


class Failure(NamedTuple):
    error: str
    # None fails the row.
    retry_in: float | None
    # False when the row was released with no attempt spent.
    is_charged: bool = True
    # Whether its handler has an on_failed, which runs if the row fails.
    has_on_failed: bool = False

    @property
    def starts_on_failed(self) -> bool:
        return self.has_on_failed and self.retry_in is None

    @classmethod
    def snooze(cls, seconds: float) -> "Failure":
        return cls("", seconds, is_charged=False)


@dataclass
class Settlement:
    """What was written. Rows that another dispatcher took over are left out."""

    delivered: int = 0
    failures: dict[int, Failure] = field(default_factory=dict)
    # Rows that count as delivered although they had no such outcome, as their handler's commit went through.
    committed: set[int] = field(default_factory=set)
    woken: int = 0


def _ours(store: Store, claim: Claim, ids: Collection[int]) -> str:
    return f"{store.dialect.among(ids)} AND lease_token = {claim.token}"


def renew(store: Store, claim: Claim, seconds: float) -> bool:
    """Extend the lease, and say whether every row is still ours."""
    if not claim.ids:
        # Each of its rows was split off, to be settled by itself.
        return True
    dialect = store.dialect
    ours = f"FROM {dialect.table()} WHERE {_ours(store, claim, claim.ids)}"
    with store.transaction():
        # A row that a handler's transaction has locked is safe from other claims as it is.
        if free := store.column(f"SELECT id {ours}{dialect.skip_locked}"):
            store.run(
                f"UPDATE {dialect.table()} SET lease_until = {dialect.later(dialect.now)} WHERE {dialect.among(free)}",
                [seconds],
            )
        return len(free) == len(claim.ids) or store.column(f"SELECT COUNT(*) {ours}") == [len(claim.ids)]


def mark_alone(store: Store, claim: Claim, is_alone: bool) -> None:
    """Note whether the claim's one row is all that this process runs."""
    dialect, count = store.dialect, claim.abandoned + 1 + is_alone * RAN_ALONE
    ours = f"{_ours(store, claim, claim.ids)} AND {_NOT_TAKEN_BACK}"
    with store.transaction():
        # Above READ COMMITTED the handler has locked its row. Other work must not wait for that.
        if store.rows(f"SELECT id FROM {dialect.table()} WHERE {ours}{dialect.skip_locked}"):
            store.run(f"UPDATE {dialect.table()} SET claims = {count} WHERE {ours}")


def take_back(store: Store, ids: Collection[int], after: Mapping[int, int]) -> None:
    """For a replay: of these rows, the leased ones that come after the id given for their lane must go again."""
    dialect = store.dialect
    leased = dialect.unindexed(f"phase = {Phase.READY:d} AND lease_token IS NOT NULL AND {_NOT_TAKEN_BACK}")
    rows = store.rows(f"SELECT id, lane FROM {dialect.table()} WHERE {dialect.among(ids)} AND {leased}") if ids else []
    if later := [row_id for row_id, lane in rows if row_id > after.get(lane, row_id)]:
        store.run(f"UPDATE {dialect.table()} SET claims = 0 WHERE {dialect.among(later)} AND {leased}")


def lock_rows(store: Store, claim: Claim, ids: Sequence[int], address: str = "") -> bool:
    """Inside a local handler's transaction. `address` is the dialect's for one row, and an UPDATE would change it."""
    table, runnable = store.dialect.table(), _runnable(store, claim, ids)
    if address:
        return bool(store.rows(f"SELECT 1 FROM {table} WHERE {runnable}{address} FOR UPDATE"))
    return store.run(f"UPDATE {table} SET claims = claims WHERE {runnable}") == len(ids)


def acknowledge(store: Store, claim: Claim, ids: Sequence[int], address: str = "") -> bool:
    """Inside a local handler's transaction: make the rows delivered. Unless that is all of them, roll back.

    They keep their lease until settle() wakes the next rows of their keys. That keeps the destination's lock out of
    the handler's transaction.
    """
    change = _delivered(store, keyed=set(map(claim.lanes.get, ids)) != {None})
    runnable = _runnable(store, claim, ids)
    return store.run(f"UPDATE {store.dialect.table()} SET {change} WHERE {runnable}{address}") == len(ids)


def are_runnable(store: Store, claim: Claim, ids: Sequence[int]) -> bool:
    return len(store.rows(f"SELECT 1 FROM {store.dialect.table()} WHERE {_runnable(store, claim, ids)}")) == len(ids)


def _runnable(store: Store, claim: Claim, ids: Sequence[int]) -> str:
    rows = f"id = {ids[0]}" if len(ids) == 1 else store.dialect.among(ids)
    condition = f"{rows} AND lease_token = {claim.token} AND delivered_at IS NULL AND {_NOT_TAKEN_BACK}"
    # The statement locks the row, and a host that vanishes now must not keep it.
    return condition + (store.dialect.limit_idling(store.handler_seconds) if store.handler_seconds else "")


def _delivered(store: Store, *, keyed: bool) -> str:
    """Assignments that leave a row as it is if it is delivered already. MySQL makes them from left to right."""
    moment = f"COALESCE(delivered_at, {store.dialect.now})"
    return (
        f"{_ONE_MORE_ATTEMPT}, phase = {Phase.DELIVERED:d}, claims = 0, due_at = {moment}, delivered_at = {moment}"
        f"{', in_order = FALSE' if keyed else ''}"
    )


def settle(
    store: Store,
    claim: Claim,
    delivered: Collection[int],
    failures: Mapping[int, Failure],
    interrupted: Collection[int] = (),
    *,
    keep: bool = True,
    suspects: Collection[int] = (),
) -> Settlement:
    """End the claim. Rows with no outcome are released as they were.

    `interrupted` are the failures that lost their connection. One costs no attempt, unless the row's last try did too.
    `suspects` are released as a crash would leave them, so that each is next claimed alone.
    """
    dialect, table = store.dialect, store.dialect.table()
    settlement = Settlement()
    done = list(delivered)
    with store.transaction():
        unsent: set[int] = set()
        if len(done) < len(claim.ids):
            others = _ours(store, claim, set(claim.ids).difference(done))
            for row_id, acknowledged, lost_before in store.rows(
                f"SELECT id, delivered_at IS NOT NULL, last_error LIKE %s FROM {table}"
                f" WHERE {others}{dialect.for_update}",
                [f"{dotted(ConnectionLost)}%"],
            ):
                if acknowledged:
                    done.append(row_id)
                    settlement.committed.add(row_id)
                elif row_id in interrupted and not lost_before:
                    settlement.failures[row_id] = Failure(failures[row_id].error, 0, is_charged=False)
                elif row_id in failures:
                    settlement.failures[row_id] = failures[row_id]
                else:
                    unsent.add(row_id)
        release = f"UPDATE {table} SET {NO_LEASE}, claims = {claim.abandoned}"
        if untried := unsent.difference(suspects):
            store.run(f"{release} WHERE {dialect.among(untried)}")
        if suspected := unsent.intersection(suspects):
            store.run(f"{release} + 1 WHERE {dialect.among(suspected)}")
        if settlement.failures:
            _write_failures(store, claim, settlement.failures, release)
        advanced = {lane for row_id in done if (lane := claim.lanes[row_id]) is not None}
        if done:
            settlement.delivered = _finish(store, claim, done, keep, keyed=bool(advanced))
        if settlement.delivered < len(done):
            # Those that a replay took back.
            store.run(f"{release} WHERE {_ours(store, claim, done)}")
        if advanced:
            # Taken last, and kept until the commit: a claim that held a row behind ours has committed by now,
            # and a later one sees ours gone. No claim waits for a leased row, so this cannot deadlock with one.
            store.lock_destination(claim.destination)
            settlement.woken = wake_heads(store, claim.destination, advanced, claim.lane_bookmarks)
    return settlement


def _write_failures(store: Store, claim: Claim, failures: Mapping[int, Failure], release: str) -> None:
    dialect = store.dialect
    wait = f"UPDATE {dialect.table()} SET {NO_LEASE}, claims = 0, due_at = {dialect.later(dialect.now)}"
    # The rows of a list may share one outcome.
    ids_by_failure = defaultdict(list)
    for row_id, failure in failures.items():
        ids_by_failure[failure].append(row_id)
    for (error, retry_in, is_charged, _), ids in ids_by_failure.items():
        rows = f"WHERE {dialect.among(ids)}"
        if is_charged:
            phase = Phase.FAILED if retry_in is None else Phase.READY
            store.run(f"{wait}, {_ONE_MORE_ATTEMPT}, last_error = %s, phase = {phase:d} {rows}", [retry_in or 0, error])
        elif error:
            store.run(f"{release}, last_error = %s {rows}", [error])
        else:
            store.run(f"{wait} {rows}", [retry_in])
    if errors := {row_id: each.error for row_id, each in failures.items() if each.starts_on_failed}:
        write_copies(store, claim, errors)


def _finish(store: Store, claim: Claim, ids: list[int], keep: bool, *, keyed: bool) -> int:
    ours = f"{_ours(store, claim, ids)} AND ({_NOT_TAKEN_BACK} OR delivered_at IS NOT NULL)"
    count = 0 if keep else store.run(f"{store.dialect.delete} WHERE {ours} AND NOT deduplicated")
    if count < len(ids):
        emptied = "" if keep else f", {without_contents(store)}"
        count += store.run(
            f"UPDATE {store.dialect.table()} SET {_delivered(store, keyed=keyed)}, {NO_LEASE}{emptied} WHERE {ours}"
        )
    return count
