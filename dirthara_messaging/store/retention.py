"""Which rows are past their retention, and their removal."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta

from ..registry import Catalog
from . import Store
from .due import Position, having_rows
from .prune import (
    EXPIRED_KEYS,
    Expired,
    ExpiredRecords,
    Pruned,
    clock,
    expired_history,
    prune_batch,
    prune_records_batch,
)
from .stats import reading

# A settle may commit a little after the time that it wrote.
_LATE = timedelta(seconds=60)


def expired_rows(
    catalog: Catalog, destinations: Iterable[str] | None = None, age: float | None = None
) -> list[Expired]:
    """By default of the destinations that this process knows, since it cannot know another's retention.

    `age` stands in for RETENTION_SECONDS.
    """
    known = catalog.destinations | {catalog.no_receiver.name: catalog.no_receiver}
    kinds = []
    for name in known if destinations is None else destinations:
        policy = known[name].policy if name in known else catalog.settings.policy
        seconds = policy.retention_seconds if age is None else age
        if seconds is not None:
            longest = max(seconds, catalog.settings.dedup_seconds)
            kinds.append(Expired(name, True, longest))
            if seconds < longest:
                kinds.append(Expired(name, False, seconds, longest))
    return kinds


def expired_records(catalog: Catalog) -> list[ExpiredRecords]:
    seconds = catalog.settings.history_seconds
    return [EXPIRED_KEYS] if seconds is None else [EXPIRED_KEYS, expired_history(seconds)]


class Pruner:
    """Remembers how far each pass came, so that rows which must stay are not read again and again."""

    def __init__(self, kinds: list[Expired], borrow: Callable[[], AbstractContextManager[Store]]) -> None:
        self._after: dict[Expired, Position | None] = dict.fromkeys(kinds)
        self._borrow = borrow

    def messages(self, *, dry_run: bool = False) -> Iterator[Pruned]:
        """Prune, and yield after each batch. No connection or lock is held in between."""
        with self._borrow() as store, reading(store):
            now = clock(store)
            found = having_rows(store, [kind.rows(store, after) for kind, after in self._after.items()])
        for (kind, after), has_rows in zip(list(self._after.items()), found, strict=True):
            done_until = (kind.as_of or now) - timedelta(seconds=kind.seconds) - _LATE
            while has_rows:
                with self._borrow() as store:
                    batch = prune_batch(store, kind, after, dry_run=dry_run)
                if batch is None:
                    break
                after, done_until = batch.position, min(done_until, batch.first_left or done_until)
                yield batch
            self._after[kind] = (done_until, 0)

    def records(self, expired: ExpiredRecords) -> Iterator[int]:
        while True:
            with self._borrow() as store:
                count = prune_records_batch(store, expired)
            if not count:
                return
            yield count
