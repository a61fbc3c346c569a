"""The rows that run a handler's on_failed. Each is a copy of the row that failed, its original."""

from collections.abc import Collection, Sequence
from typing import NamedTuple
from uuid import UUID

from django.utils.translation import gettext

from ..correlation import CAUSATION_ID
from ..envelope import on_failed_id
from ..models import OutboxMessage, OutboxMessageQuerySet
from ..schema import ON_FAILED_SUFFIX
from ..store import Store, repair
from ..store.states import State
from . import batches
from .batches import Row


class Copy(NamedTuple):
    message_id: UUID
    # A main state, "erased", or "gone" once it was pruned or discarded.
    state: str

    @property
    def is_unfinished(self) -> bool:
        return self.state in (State.PENDING, State.PROCESSING, State.FAILED)


class Refusal(NamedTuple):
    """A row that is not retried, since its on_failed could then undo the work of the retry."""

    row: Row
    copy: Copy

    @property
    def reason(self) -> str:
        text = gettext(
            "Its on_failed copy %(copy)s is unfinished (%(state)s), and could undo the retry."
            " Retry or discard that copy first, or wait for it if it has not failed."
        )
        return text % {"copy": self.copy.message_id, "state": self.copy.state}

    def __str__(self) -> str:
        return gettext("%(id)s is not retried. %(reason)s") % {"id": self.row.message_id, "reason": self.reason}


def copy_ids(row_id: int, message_id: UUID, compensations: int | None) -> list[UUID]:
    """The message ids of all copies that a row has had."""
    return [UUID(on_failed_id(row_id, str(message_id), number + 1)) for number in range(compensations or 0)]


def _copy_ids_by_row(alias: str, row_ids: Sequence[int]) -> dict[int, list[UUID]]:
    """For those of the rows that were given to their on_failed."""
    compensated = OutboxMessage.objects.using(alias).filter(compensations__gt=0)
    return {
        original[0]: copy_ids(*original)
        for part in batches.split(row_ids)
        for original in compensated.filter(id__in=part).values_list("id", "message_id", "compensations")
    }


def copy_states(alias: str, row_ids: Sequence[int]) -> dict[int, list[Copy]]:
    """For those of the rows that were given to their on_failed: the row's id -> its copies, oldest first."""
    table = OutboxMessage.objects.using(alias)
    ids = _copy_ids_by_row(alias, row_ids)
    states = {
        copy.message_id: "erased" if copy.erased_at else copy.state.value
        for part in batches.split([each for some in ids.values() for each in some])
        for copy in table.filter(message_id__in=part).only("message_id", "phase", "lease_token", "erased_at")
    }
    return {row_id: [Copy(each, states.get(each, "gone")) for each in some] for row_id, some in ids.items()}


def refusals(alias: str, rows: Sequence[Row]) -> list[Refusal]:
    copies = copy_states(alias, [row.id for row in rows])
    unfinished = ((row, next((copy for copy in copies.get(row.id, ()) if copy.is_unfinished), None)) for row in rows)
    return [Refusal(row, copy) for row, copy in unfinished if copy]


def lock_retriable(store: Store, rows: Sequence[Row], fits: str) -> list[Row]:
    """Inside a transaction: those of the rows that have no unfinished copy."""
    ids = repair.lock_failed(store, rows[0].destination, [row.id for row in rows], fits)
    # Read under the lock, since a row that is retried and fails before it gets one more copy.
    locked = [row for row in rows if row.id in ids]
    refused = {refusal.row for refusal in refusals(store.connection.alias, locked)}
    return [row for row in locked if row not in refused]


def copies_of(store: Store, rows: Sequence[Row]) -> dict[Row, int]:
    """For up to about a thousand rows: each copy that still has its contents -> its original's id."""
    table = OutboxMessage.objects.using(store.connection.alias)
    ids = _copy_ids_by_row(table.db, [row.id for row in rows])
    originals = {copy_id: row_id for row_id, some in ids.items() for copy_id in some}
    parts = (table.filter(message_id__in=part, size__gt=0) for part in batches.split(list(originals)))
    return {copy: originals[copy.message_id] for part in parts for copy in batches.read(part)}


def lock_with_copies(store: Store, rows: Sequence[Row], fits: str) -> list[Row]:
    """Inside a transaction: those of the rows that nobody works on, and their copies.

    An original stays while one of its copies is in use, so that the same filter finds both again.
    """
    destination = rows[0].destination
    idle = repair.lock_idle(store, destination, [row.id for row in rows], fits)
    # Read under the lock, since a row that fails before it gets one more copy.
    copies = copies_of(store, locked := [row for row in rows if row.id in idle])
    idle_copies = repair.lock_idle(store, destination, [copy.id for copy in copies], fits) if copies else {}
    staying = {original for copy, original in copies.items() if copy.id not in idle_copies}
    return list(dict.fromkeys([*(row for row in locked if row.id not in staying), *copies]))


def originals_by_copy(rows: OutboxMessageQuerySet, message_ids: Collection[UUID]) -> dict[UUID, UUID]:
    """The copies of these messages, even if their originals are gone. No index has them, so this reads the table."""
    wanted = {str(each): each for each in message_ids}
    copies = rows.filter(name__endswith=ON_FAILED_SUFFIX, size__gt=0).values_list("message_id", "headers")
    causes = ((copy, headers.get(CAUSATION_ID)) for copy, headers in copies.iterator())
    return {copy: wanted[cause] for copy, cause in causes if cause in wanted}
