"""On PostgreSQL, wake a station as soon as a publisher has committed rows for it."""

import logging
import selectors
import time
from collections.abc import Mapping
from typing import Any

from django.db import Error

from ..wakeup import CHANNEL, QUIET_SECONDS
from .database import Database
from .station import Station
from .upkeep import poll

logger = logging.getLogger("dirthara_messaging")

_STOP_CHECK_SECONDS = 0.25


def listen(database: Database, stations: Mapping[str, Station]) -> None:
    stopping = database.runtime.stopping
    (link,) = database.listening.links
    while not stopping.is_set():
        try:
            # Each round repeats the LISTEN under the watchdog, which finds a connection that died silently.
            with database.listening.borrow() as store:
                driver = store.connection.connection
                if driver.info.backend_pid != store.column("SELECT pg_backend_pid()")[0]:
                    # A pooler would hand our LISTEN on to the project's other clients.
                    logger.info('The database "%s" is behind a pooler, so it is polled.', database.alias)
                    break
                store.run(f"LISTEN {CHANNEL}")
                link.busy_since = None
                # What was committed while nobody listened, or announced during those two statements.
                poll(database, list(stations.values()))
                with store.connection.wrap_database_errors:
                    _relay(driver, stations, database, seconds=30)
        except Error as error:
            stopping.wait(max(0.5, database.failed(error)))
    link.close()


def _relay(driver: Any, stations: Mapping[str, Station], database: Database, seconds: float) -> None:
    until = time.monotonic() + seconds
    # Publishers stay quiet for a moment after they notify, so each wake-up is followed by a second.
    second_looks: dict[str, float] = {}
    with selectors.DefaultSelector() as selector:
        selector.register(driver.fileno(), selectors.EVENT_READ)
        while not database.runtime.stopping.is_set() and (second_looks or time.monotonic() < until):
            soonest = min(second_looks.values(), default=float("inf"))
            names = (
                _notifications(driver) if selector.select(min(soonest - time.monotonic(), _STOP_CHECK_SECONDS)) else []
            )
            now = time.monotonic()
            due = [name for name, moment in second_looks.items() if moment <= now]
            for name in due:
                del second_looks[name]
            for name in {*names, *due} & stations.keys():
                stations[name].wake()
            second_looks.update(dict.fromkeys(names, now + QUIET_SECONDS * 1.25))


def _notifications(driver: Any) -> list[str]:
    if hasattr(driver, "pgconn"):
        driver.pgconn.consume_input()
        return [notice.extra.decode(errors="replace") for notice in iter(driver.pgconn.notifies, None)]
    driver.poll()  # psycopg2
    names = [notice.payload for notice in driver.notifies]
    driver.notifies.clear()
    return names
