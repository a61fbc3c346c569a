"""The main thread: start the others, watch them, and bring them to a clean stop."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty

from django.db import Error

from ..destinations.batch import Batch
from ..exceptions import DispatchError, InvalidOption, SendTimeout
from ..registry import Catalog
from ..schema import MAX_WORKER_LENGTH
from ..store.databases import outbox_aliases, require_outbox_alias
from ..store.table_checks import require_sound_tables
from .database import Database
from .leases import poll_and_renew
from .listener import listen
from .maintenance import maintain, prepare_once
from .once import Rounds
from .plan import served_destinations
from .runtime import Runtime
from .worker import Worker
from .worker_group import WorkerGroup

TICK_SECONDS = 0.25
# With the release that follows it, this fits the ten seconds that Docker allows.
GRACE_SECONDS = 7.0
_RELEASE_SECONDS = 2.5
_LIST_REMEDY = " It was the first of a list, whose messages will now run one at a time. A smaller batch_size may help."


class Dispatcher:
    def __init__(
        self,
        catalog: Catalog,
        *,
        destinations: Sequence[str] = (),
        databases: Sequence[str] = (),
        worker_id: str | None = None,
        once: bool = False,
        grace: float = GRACE_SECONDS,
    ) -> None:
        worker_id = worker_id or f"{socket.gethostname()[:80]}:{os.getpid()}"
        if len(worker_id) > MAX_WORKER_LENGTH or not worker_id.isprintable():
            raise InvalidOption(f"WORKER_ID takes up to {MAX_WORKER_LENGTH} printable characters.")
        self.runtime = Runtime(catalog, worker_id, once)
        self.destinations = served_destinations(catalog, destinations)
        self.aliases = [require_outbox_alias(alias) for alias in dict.fromkeys(databases)] or list(outbox_aliases())
        self.grace = grace
        lease = min((each.policy.lease_seconds for each in self.destinations), default=30)
        longest = max((each.policy.send_timeout for each in self.destinations if each.is_transactional), default=None)
        self._databases = [Database(self.runtime, alias, lease, send_timeout=longest) for alias in self.aliases]
        self._groups = [WorkerGroup(database, each) for database in self._databases for each in self.destinations]
        # Those that are no workers.
        self._threads: list[threading.Thread] = []
        self._started: list[Database] = []
        self._stop_requests = 0

    def request_stop(self) -> None:
        """Safe in a signal handler. A second request ends the wait for sends that are under way."""
        self._stop_requests += 1
        self.runtime.wake_up.put(None)

    @property
    def unreachable(self) -> list[str]:
        return sorted({each.destination.name for each in self._groups if each.outage.since is not None})

    def run(self, on_tick: Callable[[], object] = lambda: None) -> None:
        """Serve until stopped. Raises what made it impossible to go on."""
        runtime, rounds = self.runtime, Rounds(self.runtime, self._groups)
        for database in self._databases:
            runtime.spawn(f"outbox {database.alias} start", partial(self._start, database))
        try:
            while not self._stop_requests and not runtime.fatal:
                self._watch()
                on_tick()
                if runtime.once and len(self._started) == len(self._databases) and rounds.are_done():
                    break
                self._sleep(TICK_SECONDS)
        finally:
            self._stop()
        if runtime.fatal:
            raise runtime.fatal

    def _start(self, database: Database) -> None:
        runtime = self.runtime
        groups = {each.destination.name: each for each in self._groups if each.database is database}
        while not runtime.stopping.is_set():
            try:
                with database.leases.borrow() as store:
                    require_sound_tables(store)
                if runtime.once:
                    prepare_once(database, list(groups.values()))
            except Error as error:
                runtime.stopping.wait(database.failed(error))
                continue
            database.worked()
            jobs = {"leases": partial(poll_and_renew, database, list(groups.values()))}
            if not runtime.once:
                jobs["maintain"] = partial(maintain, database, list(groups.values()))
                if database.dialect.has_notify:
                    jobs["listen"] = partial(listen, database, groups)
            self._threads += [runtime.spawn(f"outbox {database.alias} {name}", run) for name, run in jobs.items()]
            self._started.append(database)
            runtime.wake_up.put(None)
            return

    def _sleep(self, seconds: float) -> None:
        with suppress(Empty):
            self.runtime.wake_up.get(timeout=seconds)

    def _working(self) -> Iterator[tuple[Worker, Batch]]:
        for group in self._groups:
            for worker in list(group.workers):
                for batch in worker.batches:
                    yield worker, batch

    def _watch(self) -> None:
        for database in self._databases:
            database.cut_silent_connections()
        for group in self._groups:
            group.release_batch_mates()
        for _, batch in self._working():
            limit = batch.destination.policy.send_timeout
            if (flight := batch.in_flight) and time.monotonic() - flight[0] > limit and not batch.overran:
                envelope = batch.claim.envelopes[flight[1][0]]
                batch.time_out(flight[1], SendTimeout(f"The send was still running after SEND_TIMEOUT ({limit:g} s)."))
                self.runtime.fail(
                    DispatchError(
                        f'{envelope.name} {envelope.id} to "{envelope.destination}" outlived SEND_TIMEOUT.'
                        " A thread cannot be stopped, so this process ends for its supervisor to restart."
                        " Give the handler's or transport's own calls a timeout."
                        + (_LIST_REMEDY if batch.suspects else "")
                    )
                )

    def _stop(self) -> None:
        runtime = self.runtime
        runtime.stopping.set()
        for group in self._groups:
            group.wake()
        deadline = time.monotonic() + self.grace
        while time.monotonic() < deadline and self._stop_requests < 2:
            batches = [batch for _, batch in self._working()]
            for batch in batches:
                batch.deadline = 0
            if all(batch.overran for batch in batches):
                break
            self._watch()
            self._sleep(0.01)
        # On threads, because a database that does not answer must not keep the process alive.
        releases = [
            runtime.spawn("outbox release", partial(worker.take_over, batch)) for worker, batch in self._working()
        ]
        _join(releases, _RELEASE_SECONDS)
        runtime.finished.set()
        _join(
            [*self._threads, *(thread for group in self._groups for thread in list(group.threads))],
            0.5 if releases else 1.5,
        )
        for database in self._databases:
            for pool in database.pools:
                pool.close_free()


def _join(threads: Sequence[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
