"""One destination on one database: its workers, which start as work appears and end when they have been idle."""

import logging
import threading

from ..destinations import Destination
from ..destinations.local import UNKNOWN_NAME_REMEDY
from ..registry.event_loop import using_shared_loop
from ..store import Store, stats
from ..store.claim import Claimer
from .batch_size import ListSize
from .database import Database
from .outage import Outage
from .worker import Worker

logger = logging.getLogger("dirthara_messaging")

IDLE_SECONDS = 60


class WorkerGroup:
    def __init__(self, database: Database, destination: Destination) -> None:
        self.database = database
        self.runtime = database.runtime
        self.destination = destination
        self.scope = destination.scope()
        self.outage = Outage(f'The destination "{destination.name}"', once=self.runtime.once)
        self.lists = ListSize(destination.list_size())
        self.workers: list[Worker] = []
        self.threads: list[threading.Thread] = []
        # Those of workers that have ended. They remember where keys' rows begin.
        self._claimers: list[Claimer] = []
        self._condition = threading.Condition()
        self._called = False
        self._asleep = 0
        self._mentioned: set[str] = set()

    @property
    def is_idle(self) -> bool:
        with self._condition:
            return self._asleep == len(self.threads) and not self._called

    @property
    def has_room(self) -> bool:
        busy = len(self.threads) - self._asleep
        return busy < self.destination.policy.concurrency and not self.outage.is_paused

    def wake(self) -> None:
        """Have a worker look for rows: now, or when one is next free."""
        with self._condition:
            if self.runtime.stopping.is_set():
                self._condition.notify_all()
                return
            self._called = True
            if self._asleep:
                self._condition.notify()
            elif len(self.threads) < self.destination.policy.concurrency:
                name = f"outbox {self.database.alias} {self.destination.name} {len(self.threads) + 1}"
                self.threads.append(self.runtime.spawn(name, self._run_worker))

    def release_batch_mates(self) -> None:
        for worker in list(self.workers):
            worker.release_batch_mates(self._call_for_help)

    def mention_unknown_rows(self, store: Store) -> None:
        """Say once for each name that its rows are left to newer code, which would otherwise look like idling."""
        if not self.scope.condition:
            return
        with stats.reading(store):
            names = [name for name in stats.names_out_of_scope(store, self.scope) if name not in self._mentioned]
        if names:
            self._mentioned.update(names)
            logger.warning(
                'Rows for "%s" wait, since this process does not know %s. %s',
                self.destination.name,
                ", ".join(names),
                UNKNOWN_NAME_REMEDY,
            )

    def _run_worker(self) -> None:
        with self._condition:
            claimer = self._claimers.pop() if self._claimers else self._new_claimer()
        worker = Worker(self.database, self.destination, claimer, self.outage, self.lists)
        self.workers.append(worker)
        try:
            with using_shared_loop():
                while self._sleep(worker):
                    while not self.runtime.stopping.is_set() and worker.step(self._call_for_help):
                        pass
                    worker.rest()
        finally:
            worker.close()

    def _new_claimer(self) -> Claimer:
        runtime = self.runtime
        return Claimer(
            self.scope, runtime.catalog.settings.service, runtime.worker_id, self.destination.policy.lease_seconds
        )

    def _call_for_help(self) -> None:
        if self.has_room:
            self.wake()

    def _sleep(self, worker: Worker) -> bool:
        """Say whether the worker has been called. If not, it ends."""
        with self._condition:
            self._asleep += 1
            if self.runtime.once:
                self.runtime.wake_up.put(None)
            woken = self._condition.wait_for(lambda: self._called or self.runtime.stopping.is_set(), IDLE_SECONDS)
            self._asleep -= 1
            self._called = False
            if not woken:
                self.threads.remove(threading.current_thread())
                self.workers.remove(worker)
                self._claimers.append(worker.claimer)
            return woken and not self.runtime.stopping.is_set()
