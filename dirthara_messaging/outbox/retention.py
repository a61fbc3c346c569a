"""Which delivered rows have had their time, and their removal."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime, timedelta

from ..registry import Catalog
from .store import Store
from .store.due import having_rows
from .store.prune import Expired, clock, prune_batch, prune_keys_batch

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
            kinds += [
                Expired(name, False, seconds),
                Expired(name, True, max(seconds, catalog.settings.dedup_seconds)),
            ]
    return kinds


class Pruner:
    """Remembers how far each pass came, so that rows which must stay are not read again and again."""

    def __init__(self, kinds: list[Expired], borrow: Callable[[], AbstractContextManager[Store]]) -> None:
        self._since: dict[Expired, datetime | None] = dict.fromkeys(kinds)
        self._borrow = borrow

    def messages(self) -> Iterator[int]:
        """Prune, and yield the size of each batch. No connection or lock is held in between."""
        with self._borrow() as store:
            now = clock(store)
            found = having_rows(store, [kind.rows(store, since) for kind, since in self._since.items()])
        for (kind, since), has_rows in zip(list(self._since.items()), found, strict=True):
            while has_rows:
                with self._borrow() as store:
                    batch = prune_batch(store, kind, since)
                if batch is None:
                    break
                count, since = batch
                yield count
            self._since[kind] = now - timedelta(seconds=kind.seconds) - _LATE

    def idempotency_keys(self) -> Iterator[int]:
        while True:
            with self._borrow() as store:
                count = prune_keys_batch(store)
            if not count:
                return
            yield count
