"""What an operator may do to rows. Each is safe beside running dispatchers and skips rows it does not fit."""

from collections.abc import Collection
from typing import NamedTuple

from ...schema import DESTINATION_TABLE, DUE_INDEX, NO_RECEIVER, Phase
from . import lanes
from .settle import NO_LEASE
from .store import Store


class Repair(NamedTuple):
    """SQL fragments, in which {now} is the database's clock."""

    fits: str
    # None deletes the row.
    change: str | None
    # A row that a dispatcher may be working on is skipped when locked, not waited for.
    may_be_busy: bool = True


_AFRESH = f"phase = {Phase.READY:d}, attempts = 0, claims = 0, due_at = {{now}}"

RETRY = Repair(f"phase = {Phase.FAILED:d}", _AFRESH, may_be_busy=False)
SEND_NOW = Repair(f"phase <= {Phase.HELD:d} AND lease_token IS NULL AND due_at > {{now}}", "due_at = {now}")
REPLAY = Repair(
    f"phase = {Phase.DELIVERED:d} AND destination <> '{NO_RECEIVER}' AND size > 0",
    f"{_AFRESH}, delivered_at = NULL, last_error = '', in_order = (lane IS NOT NULL)",
    may_be_busy=False,
)
DISCARD = Repair(f"phase < {Phase.DELIVERED:d} AND (lease_until IS NULL OR lease_until <= {{now}})", None)
# The count of claims stays, so the row still runs alone and a message that kills dispatchers still fails.
RECOVER = Repair(f"phase = {Phase.READY:d} AND lease_until <= {{now}}", NO_LEASE)


def apply(store: Store, repair: Repair, destination: str, ids: Collection[int]) -> list[int]:
    """Repair up to about a thousand rows of one destination, and return the ids of those that fitted."""
    if not ids:
        return []
    dialect = store.dialect
    with store.transaction():
        store.lock_destination(destination)
        rows = store.rows(
            f"SELECT id, CASE WHEN in_order THEN lane END FROM {dialect.table()} WHERE {dialect.among(ids)}"
            f" AND {dialect.unindexed(f'destination = %s AND {repair.fits.format(now=dialect.now)}')}"
            f"{dialect.skip_locked if repair.may_be_busy else dialect.for_update}",
            [destination],
        )
        fitted = [row_id for row_id, _ in rows]
        if fitted and repair.change:
            change = repair.change.format(now=dialect.now)
            store.run(f"UPDATE {dialect.table()} SET {change} WHERE {dialect.among(fitted)}")
            if repair is REPLAY:
                store.run(f"UPDATE {DESTINATION_TABLE} SET replays = replays + 1 WHERE name = %s", [destination])
        elif fitted:
            store.run(f"{dialect.delete} WHERE {dialect.among(fitted)}")
            lanes.wake_heads(store, destination, {lane for _, lane in rows if lane is not None}, {})
    return fitted


def pass_time(store: Store, seconds: float) -> None:
    """For tests: bring every waiting row and lease that much closer to its time."""
    later = store.dialect.later
    store.run(
        f"UPDATE {store.dialect.table(DUE_INDEX)} SET due_at = {later('due_at')},"
        f" lease_until = {later('lease_until')} WHERE phase <= {Phase.HELD:d}",
        [-seconds, -seconds],
    )
