"""Write the outcomes of one worker's batches, in order.

A large batch that a transport, or handlers with atomic=False, took whole is settled on another thread, while the
worker claims and sends the next. The database then does both at once, which makes a drain about a third faster. The
next claim is told about that batch, so that its rows hold up no key. A crash can therefore repeat two such batches.
"""

import sys
import threading
from functools import partial

from django.db import Error

from ..destinations.batch import Batch
from ..destinations.failure_log import drop_frames
from ..store import Store
from .database import Database
from .outage import Outage

# From this size on, settling a batch takes long enough to be worth a thread.
_BACKGROUND_ROWS = 50
# When the settling and the next claim reach a nearby server at the same instant, its two processes are often woken on
# one core and take turns. A head start made the drain about an eighth faster on two cores.
_HEAD_START_SECONDS = 0.0003


class Settler:
    def __init__(self, database: Database, outage: Outage) -> None:
        self.database = database
        self.outage = outage
        # The batch that is being settled in the background. All of its rows were delivered.
        self.in_background: Batch | None = None
        # Rows that were split from the batch under way, and are being settled.
        self.parts: list[Batch] = []
        self._thread: threading.Thread | None = None
        self._woke_rows = False

    def settle(self, batch: Batch) -> None:
        self._join()
        is_large_and_whole = len(batch.delivered) == len(batch.claim.ids) >= _BACKGROUND_ROWS
        # A handler's own commit takes far longer than its share of the settling. SQLite does one thing at a time.
        if is_large_and_whole and not batch.commits and not self.database.dialect.has_one_writer:
            self._settle_in_background(batch)
        else:
            self._settle(batch)

    def _settle_in_background(self, batch: Batch) -> None:
        self.in_background = batch
        self._thread = self.database.runtime.spawn("outbox settle", partial(self._settle, batch))
        self._thread.join(_HEAD_START_SECONDS)

    def settle_part(self, part: Batch) -> None:
        self.parts.append(part)
        self.outage.judge(part)
        self._settle(part)
        self.parts.remove(part)

    def wait(self) -> bool:
        """Wait for the background, and say whether there was anything to wait for."""
        waited = self._thread is not None
        self._join()
        return waited

    def has_woken_rows(self) -> bool:
        """Whether held rows became ready since this was last asked."""
        woke, self._woke_rows = self._woke_rows, False
        return woke

    def _join(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None

    def _settle(self, batch: Batch) -> None:
        """Keep trying: what was sent should not be sent again just because the database was away."""
        while True:
            try:
                with self.database.claims.borrow() as store:
                    self._record_outage(store, batch)
                    batch.settle(store)
                break
            except Error as error:
                if self.database.runtime.finished.wait(self.database.failed(error)):
                    return
        self._woke_rows |= bool(batch.settlement.woken)
        self.report(batch)
        # An error that is being handled has yet to pass through the middleware, which may want its traceback.
        for reported in batch.errors.values() if sys.exception() is None else ():
            drop_frames(reported)
        if batch is self.in_background:
            self.in_background = None

    def report(self, batch: Batch) -> None:
        settlement = batch.settlement
        waits = [failure.retry_in for failure in settlement.failures.values() if failure.is_charged]
        failed = waits.count(None)
        self.database.runtime.count(
            progress=1, delivered=settlement.delivered, failed=failed, retried=len(waits) - failed
        )
        batch.report(self.database.alias)

    def _record_outage(self, store: Store, batch: Batch) -> None:
        if batch.outages:
            store.record_outage(batch.destination.name, self.outage.error)
            self.outage.may_be_recorded = True
        elif self.outage.since is None and self.outage.may_be_recorded and (batch.delivered or batch.errors):
            store.record_recovery(batch.destination.name)
            self.outage.may_be_recorded = False
