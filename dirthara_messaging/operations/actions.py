"""Retry, send now, replay, discard and recover any number of rows, a short transaction at a time.

Call them outside `transaction.atomic`, where each batch commits at once and sees what dispatchers committed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar
from uuid import UUID

from ..models import OutboxMessage, OutboxMessageQuerySet
from ..store import Store, repair, wakeup
from ..store.conflicts import rerun_on_conflict
from ..store.databases import require_outbox_alias
from .overtakers import overtaken_lanes, replay_later_rows

_T = TypeVar("_T")

BATCH_ROWS = 1_000
# Rows are found many batches at a time, because a database may sort all that match to find the first few.
PAGE_ROWS = 50_000
# How long a batch keeps trying for a lock that another transaction holds.
PATIENCE_SECONDS = 30


class Row(NamedTuple):
    id: int
    message_id: UUID
    destination: str
    name: str
    lane: int | None


# Called after each batch has committed, with the rows that it changed. They share a destination.
OnBatch = Callable[[list[Row]], object]


@dataclass(frozen=True)
class Action:
    change: repair.Repair
    newest_first: bool = False

    def fitting(self, rows: OutboxMessageQuerySet) -> OutboxMessageQuerySet:
        """Those of the rows that the action would change now."""
        store = store_of(rows)
        return rows.using(store.connection.alias).extra(where=[self.change.fits.format(now=store.dialect.now)])

    def __call__(
        self,
        rows: OutboxMessageQuerySet,
        *,
        dry_run: bool = False,
        on_batch: OnBatch | None = None,
        limit: int | None = None,
        matching: OutboxMessageQuerySet | None = None,
    ) -> int:
        """Change the rows that fit, pass over the others, and return how many changed.

        `matching` is the same selection with the rows that came since, if `rows` leaves those out. A replay takes
        those of them that have overtaken a replayed row of their key.
        """
        store, count = store_of(rows), 0
        # Destination -> lane -> row id.
        last_replayed: defaultdict[str, dict[int, int]] = defaultdict(dict)

        def note(changed: list[Row]) -> int:
            if changed and on_batch:
                on_batch(changed)
            return len(changed)

        for batch in self._batches(self.fitting(rows), limit):
            changed = batch if dry_run else self._apply(store, batch)
            count += note(changed)
            if self.change is repair.REPLAY and not dry_run:
                last_replayed[batch[0].destination] |= {row.lane: row.id for row in changed if row.lane is not None}
        for destination, last in last_replayed.items():
            if last and count != limit:
                later = self.fitting(rows if matching is None else matching).filter(destination=destination)
                count += sum(map(note, _replay_overtakers(store, later, destination, last)))
        return count

    def _apply(self, store: Store, batch: list[Row]) -> list[Row]:
        destination, ids = batch[0].destination, [row.id for row in batch]
        changed = set(patiently(store, partial(repair.apply, store, self.change, destination, ids)))
        wakeup.notify(store, [destination] if changed else [])
        return [row for row in batch if row.id in changed]

    def _batches(self, rows: OutboxMessageQuerySet, limit: int | None) -> Iterator[list[Row]]:
        for page in pages(rows, newest_first=self.newest_first, limit=limit):
            by_destination = defaultdict(list)
            for row in page:
                by_destination[row.destination].append(row)
            for group in by_destination.values():
                yield from in_batches(group)


retry = Action(repair.RETRY)
send_now = Action(repair.SEND_NOW)
replay = Action(repair.REPLAY)
# Were a key's first row to go first, a dispatcher could send the next before its turn to be discarded came.
discard = Action(repair.DISCARD, newest_first=True)
recover = Action(repair.RECOVER)


def _replay_overtakers(
    store: Store, rows: OutboxMessageQuerySet, destination: str, last_replayed: dict[int, int]
) -> Iterator[list[Row]]:
    for lanes in overtaken_lanes(rows, last_replayed):
        ids = patiently(store, partial(replay_later_rows, store, rows, destination, lanes))
        wakeup.notify(store, [destination])
        for start in range(0, len(ids), BATCH_ROWS):
            yield from pages(OutboxMessage.objects.using(rows.db).filter(id__in=ids[start : start + BATCH_ROWS]))


def store_of(rows: OutboxMessageQuerySet) -> Store:
    """Never a replica, to which a queryset without using() may point."""
    return Store.using(require_outbox_alias(rows.select_for_update().db))


def pages(rows: OutboxMessageQuerySet, *, newest_first: bool = False, limit: int | None = None) -> Iterator[list[Row]]:
    """By id. Rows published meanwhile are left out, so that the work has an end."""
    newest = OutboxMessage.objects.using(rows.db).order_by("-id").values_list("id", flat=True).first() or 0
    rest = rows = rows.filter(id__lte=newest).order_by("-id" if newest_first else "id")
    while size := PAGE_ROWS if limit is None else min(limit, PAGE_ROWS):
        page = list(map(Row._make, rest.values_list(*Row._fields)[:size]))
        yield page
        if len(page) < size:
            return
        rest = rows.filter(id__lt=page[-1].id) if newest_first else rows.filter(id__gt=page[-1].id)
        limit = None if limit is None else limit - size


def in_batches(rows: list[Row]) -> Iterator[list[Row]]:
    return (rows[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS))


def patiently(store: Store, transact: Callable[[], _T]) -> _T:
    """Run the transaction again when it loses to another."""
    return rerun_on_conflict(store.connection, transact, seconds=PATIENCE_SECONDS)
