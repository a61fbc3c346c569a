"""The thread of one database that renews leases and starts each poll."""

import time
from collections.abc import Sequence

from django.db import Error

from ..store.settle import renew
from .database import Database
from .polling import poll
from .worker_group import WorkerGroup

_OUTAGE_POLL_SECONDS = 1


def poll_and_renew(database: Database, groups: Sequence[WorkerGroup]) -> None:
    runtime = database.runtime
    policies = [group.destination.policy for group in groups] or [runtime.catalog.settings.policy]
    poll_seconds = min(policy.poll_seconds for policy in policies)
    tick = min(poll_seconds, _OUTAGE_POLL_SECONDS, *(policy.lease_seconds / 6 for policy in policies))
    polled_at, pause = float("-inf"), 0.0
    while not runtime.finished.wait(pause):
        pause = tick
        try:
            for group in groups:
                _renew_leases(database, group)
            everyone = time.monotonic() - polled_at >= poll_seconds
            if everyone:
                polled_at = time.monotonic()
            if not runtime.once and not runtime.stopping.is_set():
                poll(database, [each for each in groups if everyone or each.outage.since is not None])
        except Error as error:
            pause = min(tick, database.failed(error))
        for pool in database.pools:
            pool.close_free(only_idle=True)


def _renew_leases(database: Database, group: WorkerGroup) -> None:
    seconds = group.destination.policy.lease_seconds
    for batch in [batch for worker in list(group.workers) for batch in worker.batches]:
        if batch.valid_until - time.monotonic() < seconds * 2 / 3:
            with database.leases.borrow() as store:
                started = time.monotonic()
                if renew(store, batch.own_claim, seconds):
                    batch.valid_until = started + seconds
                else:
                    batch.deadline = 0
