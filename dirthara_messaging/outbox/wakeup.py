"""On PostgreSQL, tell idle dispatchers about new rows once they are committed. Polling is the floor.

NOTIFY inside the transaction would make all committing publishers queue for one lock.
"""

import logging
import time
from collections.abc import Iterable

from .store import Store

logger = logging.getLogger("dirthara_messaging")

CHANNEL = "dirthara_outbox"
# A process notifies once in this time for each destination, and a dispatcher looks again after it.
QUIET_SECONDS = 0.02

_notified_at: dict[tuple[str, str], float] = {}


def after_commit(store: Store, destinations: set[str]) -> None:
    connection = store.connection
    if not store.dialect.has_notify or not connection.in_atomic_block:
        return
    # An earlier hook outlives any savepoint that these rows are in, so one serves the whole transaction.
    for _, hook, _ in reversed(connection.run_on_commit[-8:]):
        if isinstance(hook, _WakeUp):
            hook.destinations |= destinations
            return
    connection.on_commit(_WakeUp(store, destinations))


class _WakeUp:
    def __init__(self, store: Store, destinations: set[str]) -> None:
        self.store = store
        self.destinations = destinations

    def __call__(self) -> None:
        now, alias = time.monotonic(), self.store.connection.alias
        names = [name for name in self.destinations if now - _notified_at.get((alias, name), 0) >= QUIET_SECONDS]
        _notified_at.update({(alias, name): now for name in names})
        notify(self.store, names)


def notify(store: Store, destinations: Iterable[str]) -> None:
    """Never raises: the rows are safe, and the next poll finds them."""
    names = list(destinations)
    if not names or not store.dialect.has_notify:
        return
    try:
        # The driver's own cursor: whether this is sent depends on timing, which a query count must not.
        with store.connection.connection.cursor() as cursor:
            cursor.execute("SELECT " + ", ".join([f"pg_notify('{CHANNEL}', %s)"] * len(names)), names)
    except Exception as error:
        logger.warning("Could not wake the dispatchers (%s); they will poll.", type(error).__name__)
