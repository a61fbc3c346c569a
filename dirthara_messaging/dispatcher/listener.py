"""On PostgreSQL, wake a worker as soon as a publisher has committed rows for it."""

import logging
import selectors
import time
from collections.abc import Mapping
from typing import Any

from django.db import Error

from .. import compat
from ..store.wakeup import CHANNEL, QUIET_SECONDS, start_listening
from .database import Database
from .polling import poll
from .worker_group import WorkerGroup

logger = logging.getLogger("dirthara_messaging")

_STOP_CHECK_SECONDS = 0.25
_LOOK_SECONDS = QUIET_SECONDS[CHANNEL] * 1.25


def listen(database: Database, groups: Mapping[str, WorkerGroup]) -> None:
    stopping = database.runtime.stopping
    (pooled,) = database.listening.members
    while not stopping.is_set():
        try:
            # Each round repeats the LISTEN under the watchdog, which finds a connection that died silently.
            with database.listening.borrow() as store:
                if not start_listening(store):
                    logger.info('The database "%s" is behind a pooler, so it is polled.', database.alias)
                    break
                pooled.busy_since = None
                # What was committed while nobody listened, or announced during those statements.
                poll(database, list(groups.values()))
                with compat.driver_errors(store.connection):
                    _relay(compat.driver_of(store.connection), groups, database, seconds=30)
        except Error as error:
            stopping.wait(max(0.5, database.failed(error)))
    pooled.close()


def _relay(driver: Any, groups: Mapping[str, WorkerGroup], database: Database, seconds: float) -> None:
    until = time.monotonic() + seconds
    # Publishers stay quiet after they notify, so each wake-up is followed by further looks until that has ended.
    next_looks: dict[str, float] = {}
    quiet_until: dict[str, float] = {}
    with selectors.DefaultSelector() as selector:
        selector.register(driver.fileno(), selectors.EVENT_READ)
        while not database.runtime.stopping.is_set() and (next_looks or time.monotonic() < until):
            soonest = min(next_looks.values(), default=float("inf"))
            is_ready = selector.select(min(soonest - time.monotonic(), _STOP_CHECK_SECONDS))
            heard = _notifications(driver) if is_ready else []
            now = time.monotonic()
            for channel, name in heard:
                if name in groups:
                    next_looks[name] = now
                    quiet_until[name] = max(quiet_until.get(name, 0), now + QUIET_SECONDS.get(channel, 0))
            for name in [name for name, moment in next_looks.items() if moment <= now]:
                groups[name].wake()
                if now < quiet_until[name]:
                    next_looks[name] = now + _LOOK_SECONDS
                else:
                    del next_looks[name]


def _notifications(driver: Any) -> list[tuple[str, str]]:
    """The channel and destination of each."""
    if hasattr(driver, "pgconn"):
        driver.pgconn.consume_input()
        notices = iter(driver.pgconn.notifies, None)
        return [(notice.relname.decode(), notice.extra.decode(errors="replace")) for notice in notices]
    driver.poll()  # psycopg2
    heard = [(notice.channel, notice.payload) for notice in driver.notifies]
    driver.notifies.clear()
    return heard
