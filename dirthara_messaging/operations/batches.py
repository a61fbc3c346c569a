"""Read any number of rows, and change them in short transactions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from uuid import UUID

from .. import compat
from ..models import OutboxMessage, OutboxMessageQuerySet
from ..store import Store, wakeup
from ..store.conflicts import rerun_on_conflict
from ..store.databases import require_outbox_alias

_T = TypeVar("_T")

BATCH_ROWS = 1_000
# Rows are read many batches at a time, because a database may sort all that match to find the first few.
PAGE_ROWS = 50_000
# How long a batch keeps trying for a lock that another transaction holds.
LOCK_TIMEOUT_SECONDS = 30


class Row(NamedTuple):
    id: int
    message_id: UUID
    name: str
    destination: str
    lane: int | None


def store_of(rows: OutboxMessageQuerySet) -> Store:
    """Never a replica, to which a queryset without using() may point."""
    return Store.using(require_outbox_alias(rows.select_for_update().db))


def read(rows: OutboxMessageQuerySet) -> list[Row]:
    return list(map(Row._make, rows.values_list(*Row._fields)))


def pages(rows: OutboxMessageQuerySet, *, newest_first: bool = False) -> Iterator[list[Row]]:
    """By id. Rows published meanwhile are left out, so that the work has an end."""
    newest = OutboxMessage.objects.using(rows.db).order_by("-id").values_list("id", flat=True).first() or 0
    rows = compat.without_reverse(rows).filter(id__lte=newest).order_by("-id" if newest_first else "id")
    yield (page := read(rows[:PAGE_ROWS]))
    while len(page) == PAGE_ROWS:
        rest = rows.filter(id__lt=page[-1].id) if newest_first else rows.filter(id__gt=page[-1].id)
        yield (page := read(rest[:PAGE_ROWS]))


def split(items: Sequence[_T]) -> Iterator[list[_T]]:
    return (list(items[start : start + BATCH_ROWS]) for start in range(0, len(items), BATCH_ROWS))


def by_destination(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Batches in which all rows have the same destination."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.destination].append(row)
    for group in groups.values():
        yield from split(group)


def commit(store: Store, destination: str, change: Callable[[], list[_T]]) -> list[_T]:
    """Run `change` in a transaction, and wake the destination's dispatchers if it returns any rows."""

    def transact() -> list[_T]:
        with store.transaction():
            return change()

    changed = rerun_on_conflict(store.connection, transact, seconds=LOCK_TIMEOUT_SECONDS)
    wakeup.notify(store, [destination] if changed else [])
    return changed
