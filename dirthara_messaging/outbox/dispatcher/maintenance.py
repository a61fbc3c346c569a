"""What a dispatcher does now and then, beside delivering."""

from collections.abc import Sequence
from itertools import chain, compress

from django.db import Error

from ..retention import Pruner, expired_rows
from ..store.due import Scope, having_rows
from .database import Database
from .station import Station

PRUNE_EVERY_SECONDS = 30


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
