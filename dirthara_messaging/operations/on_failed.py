"""The rows that run a handler's on_failed. Each is a copy of the row that failed, its original."""

from collections.abc import Collection, Sequence
from uuid import UUID

from ..correlation import CAUSATION_ID
from ..envelope import on_failed_id
from ..models import OutboxMessage, OutboxMessageQuerySet
from ..schema import ON_FAILED_SUFFIX
from ..store import Store, repair
from . import batches
from .batches import Row


def copy_ids(row_id: int, message_id: UUID, compensations: int | None) -> list[UUID]:
    """The message ids of all copies that a row has had."""
    return [UUID(on_failed_id(row_id, str(message_id), number + 1)) for number in range(compensations or 0)]


def copies_of(store: Store, rows: Sequence[Row]) -> dict[Row, int]:
    """For up to about a thousand rows: each copy that still has its contents -> its original's id."""
    table = OutboxMessage.objects.using(store.connection.alias)
    compensated = table.filter(id__in=[row.id for row in rows], compensations__gt=0)
    originals = {
        copy_id: original[0]
        for original in compensated.values_list("id", "message_id", "compensations")
        for copy_id in copy_ids(*original)
    }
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
