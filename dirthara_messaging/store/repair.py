"""The SQL of an operator's actions. operations/actions.py says which rows each of them takes.

Each change runs inside a transaction, and is safe beside running dispatchers. It is given up to about a thousand rows
of one destination, changes those that still meet the condition `fits`, and returns their ids.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from ..schema import DESTINATION_TABLE, DUE_INDEX, ON_FAILED_SUFFIX, Phase
from .ordering import listed_ids, wake_heads
from .prune import without_contents
from .settle import NO_LEASE, take_back
from .states import State
from .store import Store

Change = Callable[[Store, str, Collection[int], str], list[int]]

IS_ON_FAILED_COPY = f"name LIKE '%%{ON_FAILED_SUFFIX}'"
_START_AGAIN = f"phase = {Phase.READY:d}, attempts = 0, claims = 0, due_at = {{now}}"


def condition(store: Store, states: Iterable[State], *, with_payload: bool) -> str:
    in_a_state = " OR ".join(state.sql(store.dialect.now) for state in states)
    return f"({in_a_state}){' AND size > 0' if with_payload else ''}"


def retry(store: Store, destination: str, ids: Collection[int], fits: str) -> list[int]:
    # An open transaction that cancels a row has it locked. Waiting under the destination's lock would stop all keys.
    locked = _lock(store, destination, ids, fits, wait=True)
    store.lock_destination(destination)
    return _update(store, _START_AGAIN, locked)


def lock_failed(store: Store, destination: str, ids: Collection[int], fits: str) -> set[int]:
    """Lock the rows that `retry` would take, so that what is read about them holds until it does."""
    return set(store.column(_select(store, "id", ids, fits) + store.dialect.for_update, [destination]))


def send_now(store: Store, destination: str, ids: Collection[int], fits: str) -> list[int]:
    store.lock_destination(destination)
    return _update(store, "due_at = {now}", _lock(store, destination, ids, fits))


def recover(store: Store, destination: str, ids: Collection[int], fits: str) -> list[int]:
    """The count of claims stays, so the row still runs alone and a message that kills dispatchers still fails."""
    store.lock_destination(destination)
    return _update(store, NO_LEASE, _lock(store, destination, ids, fits))


def discard(store: Store, destination: str, ids: Collection[int], fits: str) -> list[int]:
    store.lock_destination(destination)
    if locked := _lock(store, destination, ids, fits):
        store.run(f"{store.dialect.delete} WHERE {store.dialect.among(locked)}")
        wake_heads(store, destination, {lane for lane in locked.values() if lane is not None}, {})
    return list(locked)


def erase(store: Store, destination: str, ids: Collection[int], fits: str) -> list[int]:
    """An unfinished row that remembers a duplicate is finished, not deleted. A repeat would bring its contents back."""
    dialect = store.dialect
    if locked := lock_idle(store, destination, ids, fits):
        unfinished = f"phase <> {Phase.DELIVERED:d}"
        forgettable = dialect.unindexed(f"{unfinished} AND NOT deduplicated")
        store.run(f"{dialect.delete} WHERE {dialect.among(locked)} AND {forgettable}")
        # MySQL assigns from left to right, so the phase comes after what depends on it.
        finished = f"due_at = CASE WHEN {unfinished} THEN {{now}} ELSE due_at END, phase = {Phase.DELIVERED:d}"
        emptied = f"{without_contents(store)}, replace_key = NULL, erased_at = {{now}}"
        _update(store, f"{finished}, in_order = FALSE, claims = 0, {NO_LEASE}, {emptied}", locked)
        wake_heads(store, destination, {lane for lane in locked.values() if lane is not None}, {})
    return list(locked)


def lock_idle(store: Store, destination: str, ids: Collection[int], fits: str) -> dict[int, int | None]:
    """Lock the destination and those rows that nobody works on. A delivered row keeps its lease until it is settled."""
    store.lock_destination(destination)
    return _lock(store, destination, ids, f"{fits} AND (lease_token IS NULL OR lease_until <= {store.dialect.now})")


def replay(store: Store, destination: str, ids: Collection[int], fits: str) -> list[int]:
    """Later rows of the same keys that are under way go again, behind these."""
    # A delivered row may not be settled yet. Settling locks its rows before the destination, so this must too.
    locked = _lock(store, destination, ids, fits, wait=True)
    first_ids = {lane: row_id for row_id, lane in sorted(locked.items(), reverse=True) if lane is not None}
    stop_lanes(store, destination, first_ids)
    if locked:
        store.run(f"UPDATE {DESTINATION_TABLE} SET replays = replays + 1 WHERE name = %s", [destination])
    # In its key's order, an on_failed copy would wait for ever behind the row that failed.
    in_order = f"lane IS NOT NULL AND NOT ({IS_ON_FAILED_COPY})"
    undelivered = f"{NO_LEASE}, delivered_at = NULL, last_error = '', in_order = ({in_order})"
    return _update(store, f"{_START_AGAIN}, {undelivered}", locked)


def stop_lanes(store: Store, destination: str, after: Mapping[int, int]) -> None:
    """Lock the destination. Until the transaction ends, no row of a lane is delivered if it comes after its id."""
    if after:
        listed = store.column(f"SELECT keyed_claims FROM {DESTINATION_TABLE} WHERE name = %s", [destination])
        take_back(store, listed_ids("".join(listed)), after)
    # Waiting for those rows under the lock would deadlock with their settling. Only claims made since are left.
    (listed_since,) = store.lock_destination(destination, "keyed_claims")
    if after:
        take_back(store, listed_ids(listed_since), after)


def _lock(
    store: Store, destination: str, ids: Collection[int], fits: str, *, wait: bool = False
) -> dict[int, int | None]:
    """Row id -> its lane. Without `wait`, locked rows are skipped, since a dispatcher may be working on them."""
    locking = store.dialect.for_update if wait else store.dialect.skip_locked
    return dict(store.rows(_select(store, "id, lane", ids, fits) + locking, [destination]))


def _select(store: Store, columns: str, ids: Collection[int], fits: str) -> str:
    """Its parameter is the destination."""
    dialect = store.dialect
    there = dialect.unindexed(f"destination = %s AND {fits}")
    return f"SELECT {columns} FROM {dialect.table()} WHERE {dialect.among(ids)} AND {there}"


def _update(store: Store, assignments: str, ids: Collection[int]) -> list[int]:
    """In the assignments, {now} stands for the database's clock."""
    dialect = store.dialect
    if ids:
        store.run(f"UPDATE {dialect.table()} SET {assignments.format(now=dialect.now)} WHERE {dialect.among(ids)}")
    return list(ids)


def pass_time(store: Store, seconds: float) -> None:
    """For tests: bring every waiting row and lease that much closer to its time."""
    later = store.dialect.later
    store.run(
        f"UPDATE {store.dialect.table(DUE_INDEX)} SET due_at = {later('due_at')},"
        f" lease_until = {later('lease_until')}, waiting_since = {later('waiting_since')}"
        f" WHERE phase <= {Phase.HELD:d}",
        [-seconds, -seconds, -seconds],
    )
    store.run(
        f"UPDATE {store.dialect.table(DUE_INDEX)} SET lease_until = {later('lease_until')}"
        f" WHERE phase = {Phase.DELIVERED:d} AND lease_until IS NOT NULL",
        [-seconds],
    )
