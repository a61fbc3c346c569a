"""On PostgreSQL, tell idle dispatchers about new rows once they are committed. If that fails, polling finds them.

NOTIFY inside the transaction would make all committing publishers queue for one lock.
"""

import logging
import time
from collections.abc import Iterable

from .. import compat
from . import Store

logger = logging.getLogger("dirthara_messaging")

CHANNEL = "dirthara_outbox"
# For a process that commits without a pause.
BUSY_CHANNEL = "dirthara_outbox_busy"
# After it notifies for a destination, a process keeps quiet this long, and dispatchers keep looking.
QUIET_SECONDS = {CHANNEL: 0.02, BUSY_CHANNEL: 0.2}

# By database and destination: when this process may notify again, and whether it has committed meanwhile.
_quiet: dict[tuple[str, str], tuple[float, bool]] = {}


def after_commit(store: Store, destinations: set[str]) -> None:
    connection = store.connection
    if not store.dialect.has_notify or not compat.in_atomic_block(connection):
        return
    # An earlier hook outlives any savepoint that these rows are in, so one serves the whole transaction.
    if hook := compat.recent_commit_hook(connection, _WakeUp):
        hook.destinations |= destinations
    else:
        connection.on_commit(_WakeUp(store, destinations))


class _WakeUp:
    def __init__(self, store: Store, destinations: set[str]) -> None:
        self.store = store
        self.destinations = destinations

    def __call__(self) -> None:
        now, alias = time.monotonic(), self.store.connection.alias
        by_channel: dict[str, list[str]] = {}
        for name in self.destinations:
            until, was_busy = _quiet.get((alias, name), (0, False))
            if now < until:
                _quiet[alias, name] = (until, True)
            else:
                channel = BUSY_CHANNEL if was_busy and now - until < QUIET_SECONDS[CHANNEL] else CHANNEL
                _quiet[alias, name] = (now + QUIET_SECONDS[channel], False)
                by_channel.setdefault(channel, []).append(name)
        for channel, names in by_channel.items():
            notify(self.store, names, channel)


def notify(store: Store, destinations: Iterable[str], channel: str = CHANNEL) -> None:
    """Never raises: the rows are safe, and the next poll finds them."""
    names = list(destinations)
    if not names or not store.dialect.has_notify:
        return
    try:
        # The driver's own cursor: whether this is sent depends on timing, and a test's query count must not.
        with compat.driver_of(store.connection).cursor() as cursor:
            cursor.execute("SELECT " + ", ".join([f"pg_notify('{channel}', %s)"] * len(names)), names)
    except Exception as error:
        logger.warning("Could not wake the dispatchers (%s); they will poll.", type(error).__name__)


def start_listening(store: Store) -> bool:
    """False behind a pooler, which would hand our LISTEN on to the project's other clients."""
    if compat.driver_of(store.connection).info.backend_pid != store.column("SELECT pg_backend_pid()")[0]:
        return False
    for channel in QUIET_SECONDS:
        store.run(f"LISTEN {channel}")
    return True
