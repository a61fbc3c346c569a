"""Cancel and replace waiting rows, on the caller's connection and in the caller's transaction.

That transaction may stay open for long, so it must lock only the rows that it removes. The rows are found with a plain
read, and then each is locked by its id, if it is still waiting. Dispatchers pass over a row that is locked.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from django.db import Error

from .. import compat
from ..schema import MESSAGE_TABLE, Phase, replace_lane_of
from . import wakeup
from .insert import CallerGuard, NewRow, Replacement, insert
from .mocked_clock import mocked_now
from .ordering import LANE, unfinished, wake_heads
from .store import Store

logger = logging.getLogger("dirthara_messaging")

# A row with an unsettled claim may have been sent already, and one that on_failed has run for has had its outcome.
_WAITING = (
    f"(phase < {Phase.DELIVERED:d} AND lease_token IS NULL AND claims = 0"
    f" AND (phase <> {Phase.FAILED:d} OR compensations IS NULL))"
)


class Replaceable(NamedTuple):
    """Which messages take each other's place."""

    # The type's name, and then its aliases.
    names: Sequence[str]
    replace_key: str
    tenant: str | None
    # Not only today's route: it may have changed while a message was waiting.
    destinations: Sequence[str]


class _Row(NamedTuple):
    id: int
    destination: str
    lane: int | None
    tenant: str | None
    replace_key: str | None
    size: int
    attempts: int
    is_waiting: bool
    # Times, as text.
    waiting_since: str | None
    due_at: str
    now: str


def replace(
    store: Store, row: NewRow, which: Replaceable, due: float | datetime | None, max_delay: float | None
) -> None:
    """Insert the row in place of those that wait. It leaves a row that others have locked for the claim to drop."""
    with CallerGuard(store):
        _take_write_lock(store)
        earlier = _rows_of_key(store, which)
        waiting = [each for each in earlier if each.is_waiting]
        removed = [each for each in waiting if _lock(store, each, wait=False)]
        _delete(store, removed)
    # A row that stays may be in the lane of the type's old name. The new row must follow it there.
    lanes = [each.lane for each in earlier if each not in removed and each.destination == row.destination]
    lane = lanes[-1] if lanes else None
    if lane is None:
        lane = replace_lane_of(row.name, which.replace_key, which.tenant)
    replacement = Replacement(which.replace_key, lane, *_first_and_latest(waiting, max_delay))
    insert(store, [row], due=due, replacement=replacement)


def _first_and_latest(
    waiting: Sequence[_Row], max_delay: float | None
) -> tuple[datetime | None, float | datetime | None]:
    """When the wait began, unless that is now, and when it must end."""
    # After an attempt, the wait begins anew.
    untried = [(row.waiting_since, row) for row in waiting if row.waiting_since and row.size and not row.attempts]
    if not untried:
        return None, max_delay
    since = min(datetime.fromisoformat(text) for text, _ in untried)
    if max_delay is None:
        return since, None
    # An overdue message keeps its place in a backlog, or steady changes would put it off for ever.
    now = mocked_now() or datetime.fromisoformat(waiting[0].now)
    place = min(now, *(datetime.fromisoformat(row.due_at) for _, row in untried))
    return since, max(since + timedelta(seconds=max_delay), place)


def cancel_by_key(store: Store, which: Replaceable) -> bool:
    with CallerGuard(store):
        _take_write_lock(store)
        tried: set[int] = set()
        removed: list[_Row] = []
        while True:
            rows = _rows_of_key(store, which)
            waiting = [row for row in rows if row.is_waiting and row.size and row.id not in tried]
            tried.update(row.id for row in waiting)
            locked = [row for row in waiting if _lock(store, row, wait=True)]
            removed += locked
            # If we waited for a publisher that replaced a row, look again for the row that took its place.
            if len(locked) == len(waiting):
                _remove(store, removed, rows)
                return bool(removed)


def cancel_by_id(store: Store, message_id: str, tenant: str | None) -> bool:
    """All of an event's rows or none, so that its receivers never disagree on whether it happened."""
    with CallerGuard(store):
        _take_write_lock(store)
        found = store.rows(f"SELECT {_columns(store)} FROM {MESSAGE_TABLE} WHERE message_id = %s", [message_id])
        rows = sorted(row for row in map(_Row._make, found) if row.tenant == tenant)
        if not rows or not all(row.is_waiting and row.size for row in rows):
            return False
        if not all(_lock(store, row, wait=True) for row in rows):
            return False
        lanes = [row.lane for row in rows if row.replace_key and row.lane is not None]
        _remove(store, rows, _rows_of_lanes(store, lanes, [rows[0].destination]) if lanes else [])
        return True


def _remove(store: Store, locked: Sequence[_Row], lane_rows: Sequence[_Row]) -> None:
    """`lane_rows` has the unfinished rows with the same replace_key."""
    ids = {row.id for row in locked}
    staying = [row for row in lane_rows if row.id not in ids]
    # A row that replaced one that stays is only emptied. Without it, that one would be retried after all.
    emptied = [row for row in locked if any(other.lane == row.lane and other.id < row.id for other in staying)]
    for row in emptied:
        store.run(
            f"UPDATE {store.dialect.table()} SET size = 0, payload = '', headers = NULL, phase = {Phase.READY:d},"
            f" due_at = {store.dialect.now} WHERE id = {row.id}"
        )
    _delete(store, [row for row in locked if row not in emptied])

    lanes = defaultdict(set)
    for row in locked:
        if row.lane is not None and not row.replace_key:
            lanes[row.destination].add(row.lane)
    if lanes and compat.in_atomic_block(store.connection):
        store.connection.on_commit(partial(_wake_next_rows, store, lanes))


def _wake_next_rows(store: Store, lanes: dict[str, set[int]]) -> None:
    """After the commit, because it takes the destination's lock. If it fails, stranded.py wakes the rows."""
    try:
        for destination, each in lanes.items():
            with store.transaction():
                store.lock_destination(destination)
                woken = wake_heads(store, destination, each, {})
            if woken:
                wakeup.notify(store, [destination])
    except Error as error:
        logger.warning("Could not wake the row after a cancelled one (%s); a dispatcher will.", type(error).__name__)


def _take_write_lock(store: Store) -> None:
    # On SQLite a transaction that reads first may be unable to write.
    if store.dialect.has_one_writer:
        store.run(f"UPDATE {MESSAGE_TABLE} SET size = size WHERE id = 0")


def _lock(store: Store, row: _Row, *, wait: bool) -> bool:
    return store.dialect.lock_row_if(store.connection, row.id, _WAITING, wait=wait)


def _delete(store: Store, rows: Sequence[_Row]) -> None:
    # One at a time: for a range of ids, MySQL would also lock the gap after it.
    for row in rows:
        store.run(f"{store.dialect.delete} WHERE id = {row.id}")


def _rows_of_key(store: Store, which: Replaceable) -> list[_Row]:
    lanes = [replace_lane_of(name, which.replace_key, which.tenant) for name in which.names]
    rows = _rows_of_lanes(store, lanes, which.destinations)
    return [row for row in rows if (row.replace_key, row.tenant) == (which.replace_key, which.tenant)]


def _rows_of_lanes(store: Store, lanes: Collection[int], destinations: Sequence[str]) -> list[_Row]:
    sql, params = store.dialect.select_whole_lanes(_columns(store), lanes, destinations, unfinished(store))
    return sorted(map(_Row._make, store.rows(sql, params)))


def _columns(store: Store) -> str:
    text = store.dialect.time_text
    times = f"{text('waiting_since')}, {text('due_at')}, {text(store.dialect.now)}"
    return f"id, destination, {LANE}, tenant, replace_key, size, attempts, {_WAITING}, {times}"
