"""What the holder of a claim may write. Each statement is fenced by the claim's token."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...schema import MESSAGE_TABLE, Phase
from . import lanes
from .claim import Claim
from .prune import without_contents
from .store import Store

NO_LEASE = "lease_token = NULL, lease_until = NULL"
# A count that only ever says "many" must not overflow its column.
_ONE_MORE_ATTEMPT = "attempts = attempts + CASE WHEN attempts < 2000000000 THEN 1 ELSE 0 END"


class Failure(NamedTuple):
    error: str
    # None fails the row.
    retry_in: float | None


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


def lock_row(store: Store, claim: Claim, row_id: int) -> bool:
    return _touch(store, claim, row_id, "claims = claims")


def acknowledge(store: Store, claim: Claim, row_id: int) -> bool:
    """Inside a local handler's transaction: mark the row, so that its handler never runs again."""
    return _touch(store, claim, row_id, f"delivered_at = {store.dialect.now}")


def _touch(store: Store, claim: Claim, row_id: int, change: str) -> bool:
    update = (
        f"UPDATE {MESSAGE_TABLE} SET {change}"
        f" WHERE id = {row_id} AND lease_token = {claim.token} AND delivered_at IS NULL"
    )
    if store.handler_seconds:
        # This locks the row, and a host that vanishes now must not keep it.
        update += store.dialect.limit_idling(store.handler_seconds)
    return store.run(update) == 1


def is_acknowledged(store: Store, row_id: int) -> bool:
    return bool(store.rows(f"SELECT 1 FROM {MESSAGE_TABLE} WHERE id = {row_id} AND delivered_at IS NOT NULL"))


def settle(
    store: Store,
    claim: Claim,
    delivered: Collection[int],
    failures: Mapping[int, Failure],
    interrupted: Mapping[int, str],
    *,
    keep: bool = True,
) -> Settlement:
    """End the claim. Rows with no outcome are released as they were; interrupted ones count as abandoned."""
    dialect, table = store.dialect, store.dialect.table()
    settlement = Settlement()
    done = list(delivered)
    with store.transaction():
        unsent = []
        if len(done) < len(claim.ids):
            others = _ours(store, claim, set(claim.ids).difference(done))
            for row_id, acknowledged in store.rows(
                f"SELECT id, delivered_at IS NOT NULL FROM {table} WHERE {others}{dialect.for_update}"
            ):
                if acknowledged:
                    done.append(row_id)
                    settlement.committed.add(row_id)
                elif row_id in failures:
                    settlement.failures[row_id] = failures[row_id]
                elif row_id in interrupted:
                    store.run(
                        f"UPDATE {table} SET {NO_LEASE}, last_error = %s WHERE id = {row_id}",
                        [interrupted[row_id]],
                    )
                else:
                    unsent.append(row_id)
        if unsent:
            store.run(f"UPDATE {table} SET {NO_LEASE}, claims = claims - 1 WHERE {dialect.among(unsent)}")
        for row_id, (error, retry_in) in settlement.failures.items():
            store.run(
                f"UPDATE {table} SET {NO_LEASE}, claims = 0, {_ONE_MORE_ATTEMPT}, last_error = %s,"
                f" phase = {Phase.FAILED if retry_in is None else Phase.READY:d},"
                f" due_at = {dialect.later(dialect.now)} WHERE id = {row_id}",
                [error, retry_in or 0],
            )
        advanced = {lane for row_id in done if (lane := claim.lanes[row_id]) is not None}
        if done:
            settlement.delivered = _finish(store, claim, done, keep, keyed=bool(advanced))
        if advanced:
            # Taken last, and kept until the commit: a claim that held a row behind ours has committed by now,
            # and a later one sees ours gone. No claim waits for a leased row, so this cannot deadlock with one.
            store.lock_destination(claim.destination)
            settlement.woken = lanes.wake_heads(store, claim.destination, advanced, claim.floors)
    return settlement


def _finish(store: Store, claim: Claim, ids: list[int], keep: bool, *, keyed: bool) -> int:
    now, ours = store.dialect.now, _ours(store, claim, ids)
    count = 0 if keep else store.run(f"{store.dialect.delete} WHERE {ours} AND NOT deduplicated")
    if count < len(ids):
        leave_lane = "in_order = FALSE, " if keyed else ""
        emptied = "" if keep else f"{without_contents(store)}, "
        count += store.run(
            f"UPDATE {store.dialect.table()} SET phase = {Phase.DELIVERED:d}, {leave_lane}{emptied}{NO_LEASE},"
            f" claims = 0, {_ONE_MORE_ATTEMPT}, due_at = {now}, delivered_at = COALESCE(delivered_at, {now})"
            f" WHERE {ours}"
        )
    return count
