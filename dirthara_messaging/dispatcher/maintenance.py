"""What a dispatcher does now and then, beside delivering."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress

from django.db import Error

from ..store.bookmarks import FullSearch
from ..store.due import Scope, having_rows
from ..store.retention import Pruner, expired_records, expired_rows
from ..store.stranded import StrandedRows
from .database import Database
from .worker_group import WorkerGroup

PRUNE_EVERY_SECONDS = 30
WAKE_EVERY_SECONDS = 15

# A chore does a short piece of its work, and returns the seconds until the next.
Chore = Callable[[], float]


def prepare_once(database: Database, groups: Sequence[WorkerGroup]) -> None:
    """The part of the maintenance that a run with --once needs before it delivers."""
    _stranded_rows(database, groups).wake()
    _mention_unknown_rows(database, groups)


def maintain(database: Database, groups: Sequence[WorkerGroup]) -> None:
    """The chores take turns, so a long prune delays none of the others."""
    chores: list[Chore] = [
        partial(_wake_stranded, _stranded_rows(database, groups), groups),
        partial(_move_bookmarks, database, FullSearch([group.scope for group in groups])),
        _Pruning(database, groups),
    ]
    due = dict.fromkeys(chores, time.monotonic() + 1)
    while True:
        chore = min(due, key=due.__getitem__)
        if database.runtime.stopping.wait(max(0, due[chore] - time.monotonic())):
            return
        try:
            pause = chore()
        except Error as error:
            pause = max(1, database.failed(error))
        due[chore] = time.monotonic() + pause


def _stranded_rows(database: Database, groups: Sequence[WorkerGroup]) -> StrandedRows:
    return StrandedRows([group.destination.name for group in groups], database.claims.borrow)


def _wake_stranded(stranded: StrandedRows, groups: Sequence[WorkerGroup]) -> float:
    woken = stranded.wake()
    for group in groups:
        if group.destination.name in woken:
            group.scope.bookmark.clear()
            group.wake()
    # Rows that a crash has stranded should wait no longer than those that it has left leased.
    return min([WAKE_EVERY_SECONDS, *(group.destination.policy.lease_seconds / 2 for group in groups)])


def _move_bookmarks(database: Database, search: FullSearch) -> float:
    with database.claims.borrow() as store:
        return search.run(store)


def _mention_unknown_rows(database: Database, groups: Sequence[WorkerGroup]) -> None:
    with database.claims.borrow() as store:
        due = having_rows(store, [Scope(group.destination.name).due_rows(store) for group in groups])
        for group in compress(groups, due):
            group.mention_unknown_rows(store)


class _Pruning:
    """Prunes one batch a turn. Each pass begins by mentioning rows that nothing here handles."""

    def __init__(self, database: Database, groups: Sequence[WorkerGroup]) -> None:
        self._database, self._groups = database, groups
        kinds = expired_rows(database.runtime.catalog)
        self._pruner = Pruner(kinds, database.claims.borrow)
        # Small and often under a short retention, so that the table's size stays level.
        self._every = min([PRUNE_EVERY_SECONDS, *(max(kind.seconds / 2, 5) for kind in kinds if kind.seconds)])
        self._batches: Iterator[object] | None = None

    def __call__(self) -> float:
        # After an error, the next turn begins a new pass.
        batches, self._batches = self._batches, None
        if batches is None:
            _mention_unknown_rows(self._database, self._groups)
            records = map(self._pruner.records, expired_records(self._database.runtime.catalog))
            batches = chain(self._pruner.messages(), *records)
        if next(batches, None) is None:
            return self._every
        self._batches = batches
        return 0
