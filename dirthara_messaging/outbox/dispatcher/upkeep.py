"""The thread of one database that renews leases and starts each poll."""

import time
from collections.abc import Sequence

from django.db import Error

from ..store.settle import renew
from .database import Database
from .polling import poll
from .station import Station

_OUTAGE_POLL_SECONDS = 1


def poll_and_renew(database: Database, stations: Sequence[Station]) -> None:
    runtime = database.runtime
    policies = [station.destination.policy for station in stations] or [runtime.catalog.settings.policy]
    poll_seconds = min(policy.poll_seconds for policy in policies)
    tick = min(poll_seconds, _OUTAGE_POLL_SECONDS, *(policy.lease_seconds / 6 for policy in policies))
    polled_at, pause = float("-inf"), 0.0
    while not runtime.finished.wait(pause):
        pause = tick
        try:
            for station in stations:
                _renew_leases(database, station)
            everyone = time.monotonic() - polled_at >= poll_seconds
            if everyone:
                polled_at = time.monotonic()
            if not runtime.once and not runtime.stopping.is_set():
                poll(database, [each for each in stations if everyone or each.outage.since is not None])
        except Error as error:
            pause = min(tick, database.failed(error))
        for pool in database.pools:
            pool.close_free(only_idle=True)


def _renew_leases(database: Database, station: Station) -> None:
    seconds = station.destination.policy.lease_seconds
    for batch in [batch for worker in list(station.workers) for batch in worker.batches]:
        if batch.valid_until - time.monotonic() < seconds * 2 / 3:
            with database.upkeep.borrow() as store:
                started = time.monotonic()
                if renew(store, batch.own_claim, seconds):
                    batch.valid_until = started + seconds
                else:
                    batch.deadline = 0
