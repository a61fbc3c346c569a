"""Ask the database which destinations have due rows, and wake their workers."""

from collections.abc import Sequence

from ..store.due import having_rows
from .database import Database
from .station import Station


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
