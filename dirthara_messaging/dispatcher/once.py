"""When a run with --once is done: after a round of polls that found nothing, since handlers may publish."""

from collections.abc import Sequence
from functools import partial

from django.db import Error

from .database import Database
from .polling import poll
from .runtime import Runtime
from .worker_group import WorkerGroup


class Rounds:
    def __init__(self, runtime: Runtime, groups: Sequence[WorkerGroup]) -> None:
        self._runtime = runtime
        self._groups = groups
        self._polling: set[Database] = set()
        self._progress_at_last_round = -1

    def are_done(self) -> bool:
        """If the workers are idle but did work in the last round, this starts the next."""
        if self._polling or not all(group.is_idle for group in self._groups):
            return False
        progress = self._runtime.totals["progress"]
        if progress == self._progress_at_last_round:
            return True
        self._progress_at_last_round = progress
        self._polling = {group.database for group in self._groups}
        # On threads, so that the supervisor can still cut a connection that is silent.
        for database in list(self._polling):
            self._runtime.spawn(f"outbox {database.alias} poll", partial(self._poll, database))
        return False

    def _poll(self, database: Database) -> None:
        groups = [group for group in self._groups if group.database is database and group.outage.since is None]
        while not self._runtime.stopping.is_set():
            try:
                poll(database, groups)
                break
            except Error as error:
                self._runtime.stopping.wait(database.failed(error))
        self._polling.remove(database)
        self._runtime.wake_up.put(None)
