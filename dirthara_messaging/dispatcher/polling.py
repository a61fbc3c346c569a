"""Ask the database which destinations have due rows, and wake their workers."""

from collections.abc import Sequence

from ..store.due import having_rows
from .database import Database
from .worker_group import WorkerGroup


def poll(database: Database, groups: Sequence[WorkerGroup]) -> None:
    """One statement asks for all of them."""
    groups = [group for group in groups if group.has_room]
    if groups:
        with database.leases.borrow() as store:
            found = having_rows(store, [group.scope.due_rows(store) for group in groups])
        database.worked()
        for group, has_rows in zip(groups, found, strict=True):
            if has_rows:
                group.wake()
