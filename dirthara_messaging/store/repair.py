"""What an operator may do to rows. Each is safe beside running dispatchers and skips rows it does not fit."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..schema import DESTINATION_TABLE, DUE_INDEX, NO_RECEIVER, Phase
from .ordering import listed_ids, wake_heads
from .settle import NO_LEASE, take_back
from .store import Store


class Repair(NamedTuple):
    """SQL fragments, in which {now} is the database's clock."""

    fits: str
    # None deletes the row.
    change: str | None
    # A row that a dispatcher may be working on is skipped when locked, not waited for.
    may_be_busy: bool = True


_AFRESH = f"phase = {Phase.READY:d}, attempts = 0, claims = 0, due_at = {{now}}"
_REPLAYED = f"{_AFRESH}, {NO_LEASE}, delivered_at = NULL, last_error = '', in_order = (lane IS NOT NULL)"

RETRY = Repair(f"phase = {Phase.FAILED:d}", _AFRESH, may_be_busy=False)
SEND_NOW = Repair(f"phase <= {Phase.HELD:d} AND lease_token IS NULL AND due_at > {{now}}", "due_at = {now}")
REPLAY = Repair(
    f"phase = {Phase.DELIVERED:d} AND destination <> '{NO_RECEIVER}' AND size > 0",
    _REPLAYED,
    may_be_busy=False,
)
DISCARD = Repair(f"phase < {Phase.DELIVERED:d} AND (lease_until IS NULL OR lease_until <= {{now}})", None)
# The count of claims stays, so the row still runs alone and a message that kills dispatchers still fails.
RECOVER = Repair(f"phase = {Phase.READY:d} AND lease_until <= {{now}}", NO_LEASE)


def apply(store: Store, repair: Repair, destination: str, ids: Collection[int]) -> list[int]:
    """Repair up to about a thousand rows of one destination, and return the ids of those that fitted."""
    if not ids:
        return []
    with store.transaction():
        if repair is REPLAY:
            return replay(store, destination, ids)
        store.lock_destination(destination)
        fitted = _lock_fitting(store, repair, destination, ids)
        if fitted and repair.change:
            _change(store, repair.change, fitted)
        elif fitted:
            store.run(f"{store.dialect.delete} WHERE {store.dialect.among(fitted)}")
            wake_heads(store, destination, {lane for lane in fitted.values() if lane is not None}, {})
    return list(fitted)


def replay(store: Store, destination: str, ids: Collection[int]) -> list[int]:
    """Inside a transaction. Later rows of the same keys that are under way go again, behind these."""
    # A delivered row may not be settled yet, and a settling locks its rows before the destination.
    fitted = _lock_fitting(store, REPLAY, destination, ids)
    first_ids = {lane: row_id for row_id, lane in sorted(fitted.items(), reverse=True) if lane is not None}
    stop_lanes(store, destination, first_ids)
    if fitted:
        _change(store, _REPLAYED, fitted)
        store.run(f"UPDATE {DESTINATION_TABLE} SET replays = replays + 1 WHERE name = %s", [destination])
    return list(fitted)


def stop_lanes(store: Store, destination: str, after: Mapping[int, int]) -> None:
    """Lock the destination. Until the transaction ends, no row of a lane is delivered if it comes after its id."""
    if after:
        listed = store.column(f"SELECT keyed_claims FROM {DESTINATION_TABLE} WHERE name = %s", [destination])
        take_back(store, listed_ids("".join(listed)), after)
    # Waiting for those rows under the lock would deadlock with their settling. Only claims made since are left.
    (listed_since,) = store.lock_destination(destination, "keyed_claims")
    if after:
        take_back(store, listed_ids(listed_since), after)


def _lock_fitting(store: Store, repair: Repair, destination: str, ids: Collection[int]) -> dict[int, int | None]:
    """Row id -> its lane."""
    dialect = store.dialect
    return dict(
        store.rows(
            f"SELECT id, lane FROM {dialect.table()} WHERE {dialect.among(ids)}"
            f" AND {dialect.unindexed(f'destination = %s AND {repair.fits.format(now=dialect.now)}')}"
            f"{dialect.skip_locked if repair.may_be_busy else dialect.for_update}",
            [destination],
        )
    )


def _change(store: Store, change: str, ids: Collection[int]) -> None:
    dialect = store.dialect
    store.run(f"UPDATE {dialect.table()} SET {change.format(now=dialect.now)} WHERE {dialect.among(ids)}")


def pass_time(store: Store, seconds: float) -> None:
    """For tests: bring every waiting row and lease that much closer to its time."""
    later = store.dialect.later
    store.run(
        f"UPDATE {store.dialect.table(DUE_INDEX)} SET due_at = {later('due_at')},"
        f" lease_until = {later('lease_until')} WHERE phase <= {Phase.HELD:d}",
        [-seconds, -seconds],
    )
    store.run(
        f"UPDATE {store.dialect.table(DUE_INDEX)} SET lease_until = {later('lease_until')}"
        f" WHERE phase = {Phase.DELIVERED:d} AND lease_until IS NOT NULL",
        [-seconds],
    )
