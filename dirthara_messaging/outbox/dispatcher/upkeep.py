"""The chores of one database, each a thread's loop: polling and renewing, and tidying."""

import time
from collections.abc import Sequence
from itertools import chain, compress

from django.db import Error

from ..retention import Pruner, expired_rows
from ..store.due import Scope, having_rows
from ..store.settle import renew
from .database import Database
from .station import Station

PRUNE_EVERY_SECONDS = 30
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
                if renew(store, batch.claim, seconds):
                    batch.valid_until = started + seconds
                else:
                    batch.deadline = 0


def poll(database: Database, stations: Sequence[Station]) -> None:
    """One statement asks for all of them."""
    stations = [station for station in stations if station.has_room]
    if stations:
        with database.upkeep.borrow() as store:
            found = having_rows(store, [station.scope.due_rows(store) for station in stations])
        database.worked()
        for station, has_rows in zip(stations, found, strict=True):
            if has_rows:
                station.wake()


def mention_unknown_rows(database: Database, stations: Sequence[Station]) -> None:
    with database.claims.borrow() as store:
        due = having_rows(store, [Scope(station.destination.name).due_rows(store) for station in stations])
        for station in compress(stations, due):
            station.mention_unknown_rows(store)


def tidy(database: Database, stations: Sequence[Station]) -> None:
    """Prune, and mention rows that nothing here handles."""
    runtime = database.runtime
    kinds = expired_rows(runtime.catalog)
    pruner = Pruner(kinds, database.claims.borrow)
    # Small and often under a short retention, so that the table's size stays level.
    every = min([PRUNE_EVERY_SECONDS, *(max(kind.seconds / 2, 5) for kind in kinds if kind.seconds)])
    pause = 1.0
    while not runtime.stopping.wait(pause):
        try:
            mention_unknown_rows(database, stations)
            for _ in chain(pruner.messages(), pruner.idempotency_keys()):
                if runtime.stopping.is_set():
                    return
            pause = every
        except Error as error:
            pause = max(1, database.failed(error))
