"""One thread's loop: claim, send, settle."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from django.db import Error, connections, reset_queries

from ..destinations import Destination
from ..destinations.batch import Batch
from ..store import Store
from ..store.claim import Claim, Claimer
from ..store.pool import PooledConnection
from .batch_size import BatchSize, ListSize
from .database import Database
from .handler_connection import HandlerConnection
from .outage import Outage
from .settler import Settler

logger = logging.getLogger("dirthara_messaging")

_SLOW_SEND_SECONDS = 1.0


class Worker:
    def __init__(
        self, database: Database, destination: Destination, claimer: Claimer, outage: Outage, lists: ListSize
    ) -> None:
        self.database = database
        self.runtime = database.runtime
        self.destination = destination = destination.for_worker()
        self.outage = outage
        self.claimer = claimer
        self.batch_size = BatchSize(destination.policy, pipelined=destination.is_pipelined, lists=lists)
        self.settler = Settler(database, outage)
        self.borrowed = HandlerConnection(database)
        # For a destination without handlers, which runs no SQL.
        self._own_store = Store.using(database.alias)
        self._batch: Batch | None = None

    @property
    def batches(self) -> list[Batch]:
        """Those not yet settled, for the threads that renew leases and watch for overruns."""
        return [batch for batch in (self._batch, self.settler.in_background, *self.settler.parts) if batch]

    def step(self, call_for_help: Callable[[], None]) -> bool:
        """Work one batch, and say whether to look for another at once."""
        try:
            self.runtime.trials.wait()
            with ExitStack() as stack:
                if self.destination.is_transactional:
                    # The connection comes first, so that no claimed rows wait for one.
                    stack.enter_context(self.borrowed).store_for(atomic=True)
                claim = self._claim(stack)
                if claim is None:
                    return self.settler.wait() or (self.claimer.only_held_rows and self.outage.since is None)
                if len(claim.ids) >= self.batch_size.limit or claim.abandoned:
                    call_for_help()
                self._work(claim, call_for_help)
        except Error as error:
            self.runtime.stopping.wait(self.database.failed(error))
        finally:
            self._batch = None
        return True

    def _claim(self, stack: ExitStack) -> Claim | None:
        outage = self.outage
        if self.runtime.stopping.is_set() or outage.is_paused:
            return None
        probing = outage.since is not None
        if probing:
            if not outage.probing.acquire(blocking=False):
                return None
            stack.callback(outage.probing.release)

        if self.settler.has_woken_rows():
            self.claimer.scope.bookmark.clear()
            self.claimer.rewind()
        unsettled = self.settler.in_background
        with self.database.claims.borrow() as store:
            if probing:
                claim = outage.claim_probe(self.claimer, store)
            else:
                claim = self.claimer.claim(store, self.batch_size.limit, after=unsettled.claim if unsettled else None)
        self.database.worked()
        if self.claimer.only_held_rows:
            self.runtime.count(progress=1)
        return claim

    def _work(self, claim: Claim, call_for_help: Callable[[], None]) -> None:
        started = time.monotonic()
        deadline = float("inf") if claim.abandoned else started + 4 * self.batch_size.budget
        valid_until = claim.leased_at + self.destination.policy.lease_seconds
        self._batch = batch = Batch(
            claim, self.destination, valid_until, deadline, on_error=self._settle_finished, drops_frames=True
        )
        if claim.abandoned:
            # Should this row kill the process, it takes no other along.
            self.settler.wait()
        most = self._release_surplus(batch, call_for_help)
        if not batch.fail_if_it_crashed_alone() and not self.runtime.stopping.is_set():
            with self.runtime.trials.sending(batch, self.database.claims):
                self._send(batch)
            self.batch_size.lists.rows = self.destination.list_size(claim.envelopes)
            self.batch_size.observe(min(batch.answered, most), time.monotonic() - started)
            self.outage.judge(batch)
        if batch.taken_over:
            return
        lost = batch.stopped_by and _database_error(batch.stopped_by)
        self.settler.settle(batch)
        if len(batch.delivered) == len(claim.ids) and not self.settler.in_background:
            self.claimer.settled_token = claim.token
        if batch.answered < len(claim.ids):
            # The rest were released behind the claim's bookmark.
            self.claimer.rewind()
        # As at the end of a request, for the connections that user code opened.
        connections.close_all()
        if lost:
            # This also drops the pool's other connections, or each would interrupt the same row in turn.
            raise lost

    def _release_surplus(self, batch: Batch, call_for_help: Callable[[], None]) -> int:
        """A claim that was enlarged for a batch handler must not keep the rows of slow handlers from other workers.

        Returns how many of its rows may count towards the size of the next claim.
        """
        count, claimed = self.batch_size.by_time, len(batch.claim.ids)
        if claimed <= count or not (rows := self.destination.surplus(batch.claim, count)):
            return claimed
        self.settler.settle_part(batch.split_unsent(rows))
        call_for_help()
        return count

    def _settle_finished(self, batch: Batch) -> None:
        """An error keeps its frames and all their variables, so it is not kept until the end of the batch."""
        if batch.interrupted:
            # Before the row is released, or another lost connection would interrupt it again.
            self.database.handlers.close_free()
        self.settler.settle_part(batch.split_finished())

    def release_batch_mates(self, call_for_help: Callable[[], None]) -> None:
        """For the supervisor: do not let one slow send hold up the other rows of its batch."""
        batch = self._batch
        # On SQLite nothing can be written while an atomic handler runs.
        if batch is None or self.borrowed.is_the_only_one:
            return
        if part := batch.split_from_slow_send(_SLOW_SEND_SECONDS):

            def settle() -> None:
                self.settler.settle_part(part)
                call_for_help()

            self.runtime.spawn("outbox settle", settle)

    def take_over(self, batch: Batch) -> None:
        """For the supervisor, when this worker is stuck in user code. Nothing that it writes later has any effect."""
        database, batch.taken_over, batch.deadline = self.database, True, 0
        if in_use := self.borrowed.store:
            database.dialect.abort(in_use.connection)
        # The pool's connections may all be in use.
        with closing(PooledConnection(database.alias, database.idle_timeout)) as spare:
            try:
                with spare.use() as store:
                    batch.settle(store)
                self.settler.report(batch)
            except Error:
                name = self.destination.name
                logger.warning('Could not release the rows of "%s"; they return when their lease ends.', name)

    def _send(self, batch: Batch) -> None:
        database, store = self.database, self.borrowed.store
        if store is None:
            self.destination.deliver(batch, self._own_store)
        else:
            if database.autocommit_handlers is not database.handlers:
                batch.store_for = self._switch_store
            connections[database.alias] = store.connection
            try:
                self.destination.deliver(batch, store)
            finally:
                del connections[database.alias]
            if not batch.commits and not batch.taken_over:
                self.borrowed.keep_alive()
        if batch.interrupted or batch.suspects:
            self.database.handlers.close_free()
        reset_queries()

    def _switch_store(self, atomic: bool) -> Store:
        before = self.borrowed.store
        if (store := self.borrowed.store_for(atomic)) is not before:
            connections[self.database.alias] = store.connection
        return store

    def rest(self) -> None:
        self.batch_size.rest()
        # What wakes it next may have committed behind the claim's bookmark.
        self.claimer.rewind()

    def close(self) -> None:
        self.settler.wait()
        self.destination.close()
        if self.runtime.finished.is_set():
            # It has outlived the supervisor, which could not close a connection that was in use.
            for pool in self.database.pools:
                pool.close_free()


def _database_error(stop: BaseException) -> Error | None:
    cause = stop.__cause__
    return cause if cause is None or isinstance(cause, Error) else _database_error(cause)
