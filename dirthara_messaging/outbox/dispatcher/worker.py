"""One thread's loop: claim, send, settle."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from django.db import Error, connections, reset_queries

from ...conf import Destination
from ...transports.loading import build_transport
from ..batch import Batch
from ..local import LocalDelivery
from ..remote import pipelines, send_remotely
from ..store import Store
from ..store.claim import Claim, Claimer
from ..store.due import Scope
from .database import Database
from .outage import Outage
from .pace import Pace


class Worker:
    def __init__(self, database: Database, destination: Destination, scope: Scope, outage: Outage) -> None:
        self.database = database
        self.runtime = runtime = database.runtime
        self.destination = destination
        self.outage = outage
        self.claimer = Claimer(
            scope, runtime.catalog.settings.service, runtime.worker_id, destination.policy.lease_seconds
        )
        self.transport = None if destination.is_local else build_transport(destination)
        self.local = LocalDelivery(runtime.catalog)
        self.pace = Pace(destination.policy, pipelined=self.transport is not None and pipelines(self.transport))
        # Read by the threads that renew leases and watch for overruns.
        self.batch: Batch | None = None
        self.handler_store: Store | None = None

    def step(self, call_for_help: Callable[[], None]) -> bool:
        """Work one batch, and say whether to look for another at once."""
        try:
            with ExitStack() as stack:
                if self.destination.is_local:
                    # The connection comes first, so that no rows are hoarded while waiting for one.
                    self.handler_store = stack.enter_context(self.database.handlers.borrow())
                claim = self._claim(stack)
                if claim is None:
                    return self.claimer.made_way and self.outage.since is None
                if len(claim.ids) >= self.pace.limit or claim.abandoned:
                    call_for_help()
                self._work(claim)
        except Error as error:
            self.runtime.stopping.wait(self.database.failed(error))
        finally:
            self.batch = self.handler_store = None
        return True

    def _claim(self, stack: ExitStack) -> Claim | None:
        outage, quarantine = self.outage, self.runtime.quarantine
        if self.runtime.stopping.is_set() or outage.is_paused:
            return None
        probing = outage.since is not None
        if probing:
            if not outage.probing.acquire(blocking=False):
                return None
            stack.callback(outage.probing.release)

        def admit() -> bool:
            if admitted := quarantine.acquire(blocking=False):
                stack.callback(quarantine.release)
            return admitted

        with self.database.claims.borrow() as store:
            claim = self.claimer.claim(store, 1 if probing else self.pace.limit, admit=admit, avoid=outage.tried)
            if probing and claim is None and not self.claimer.made_way and outage.probe_is_due:
                outage.tried = frozenset()
                claim = self.claimer.claim(store, 1, admit=admit)
        self.database.worked()
        if self.claimer.made_way:
            self.runtime.count(claims=1)
        return claim

    def _work(self, claim: Claim) -> None:
        policy, started = self.destination.policy, time.monotonic()
        self.batch = batch = Batch(
            claim, self.destination, claim.leased_at + policy.lease_seconds, started + 4 * self.pace.budget
        )
        with self.database.claims.borrow() if claim.abandoned else nullcontext() as store:
            decided = store is not None and batch.is_decided(store)
        if not decided and not self.runtime.stopping.is_set():
            self._send(batch)
            self.pace.observe(len(batch.delivered) + len(batch.errors), time.monotonic() - started)
            self.outage.judge(batch)
        if batch.taken_over:
            return
        self._settle(batch)
        if batch.stopped_by and isinstance(error := batch.stopped_by.__cause__, Error):
            # This also drops the pool's other connections, or each would interrupt the same row in turn.
            raise error

    def _send(self, batch: Batch) -> None:
        alias = self.database.alias
        if self.transport is not None:
            send_remotely(batch, self.transport)
        else:
            assert self.handler_store is not None
            connections[alias] = self.handler_store.connection
            try:
                self.local.send(batch, self.handler_store)
            finally:
                del connections[alias]
            if batch.interrupted:
                self.database.handlers.close_free()
        reset_queries()

    def _settle(self, batch: Batch) -> None:
        """Keep trying: what was sent should not be sent again just because the database was away."""
        while True:
            try:
                with self.database.claims.borrow() as store:
                    self._record_outage(store, batch)
                    batch.settle(store)
                break
            except Error as error:
                if self.runtime.finished.wait(self.database.failed(error)):
                    return
        if batch.settlement.woken or len(batch.delivered) < len(batch.claim.ids):
            self.claimer.rewind()
        self.report(batch)
        # As at the end of a request, for the connections that user code opened.
        connections.close_all()

    def report(self, batch: Batch) -> None:
        settlement = batch.settlement
        failed = sum(failure.retry_in is None for failure in settlement.failures.values())
        self.runtime.count(
            claims=1, delivered=settlement.delivered, failed=failed, retried=len(settlement.failures) - failed
        )
        batch.report(self.database.alias)

    def _record_outage(self, store: Store, batch: Batch) -> None:
        if batch.outages:
            store.record_outage(self.destination.name, self.outage.error)
            self.outage.may_be_recorded = True
        elif self.outage.since is None and self.outage.may_be_recorded and (batch.delivered or batch.errors):
            store.record_recovery(self.destination.name)
            self.outage.may_be_recorded = False

    def rest(self) -> None:
        self.pace.rest()
        # What wakes it next may have committed behind the position.
        self.claimer.rewind()

    def close(self) -> None:
        if self.transport is not None:
            self.transport.close()
