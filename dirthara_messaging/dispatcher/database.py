"""One outbox database as a dispatcher uses it: its share of MAX_CONNECTIONS, and its outages."""

import logging
import threading
import time

from django.db import Error

from ..exceptions import DispatchError
from ..store import Store
from ..store.pool import Pool
from ..text import describe
from .runtime import Runtime

logger = logging.getLogger("dirthara_messaging")

# How long --once keeps trying a database that fails.
_ONCE_RETRY_SECONDS = 5
# PostgreSQL counts milliseconds in 31 bits.
_LONGEST_SERVER_TIMEOUT = 2_000_000


class Database:
    def __init__(self, runtime: Runtime, alias: str, lease_seconds: float, *, send_timeout: float | None) -> None:
        """`send_timeout` is the longest of the local destinations, or None when there are none."""
        self.runtime = runtime
        self.alias = alias
        self.dialect = Store.using(alias).dialect
        self.idle_timeout = max(2.0, lease_seconds)
        handler_seconds = min((send_timeout or 0) + self.idle_timeout, _LONGEST_SERVER_TIMEOUT)
        if self.dialect.has_one_writer:
            # Taking turns on one connection is fair, which waiting for SQLite's lock is not.
            self.claims = self.handlers = self.leases = self.listening = Pool(alias, 1, self.idle_timeout)
            # A handler that holds no lock must not keep that connection from the others.
            spare = runtime.catalog.settings.max_connections - 1
            self.autocommit_handlers = Pool(alias, spare, self.idle_timeout, handler_seconds=handler_seconds)
        else:
            # Leases renew on a connection of their own, and slow handlers cannot take those for claims.
            spare = runtime.catalog.settings.max_connections - 2
            for_claims = max(1, spare // 8) if send_timeout else spare
            self.leases = Pool(alias, 1, self.idle_timeout)
            self.listening = Pool(alias, 1, self.idle_timeout)
            self.claims = Pool(alias, for_claims, self.idle_timeout)
            self.handlers = Pool(alias, spare - for_claims, self.idle_timeout, handler_seconds=handler_seconds)
            self.autocommit_handlers = self.handlers
        self.pools = {self.claims, self.handlers, self.autocommit_handlers, self.leases, self.listening}
        self._down_since: float | None = None
        self._lock = threading.Lock()

    def cut_silent_connections(self) -> None:
        """For the watchdog. A handler's statement may take any time, so its connection is judged by the one for leases.

        The others say nothing about it: their statements can be slow on a database that works.
        """
        for pooled in (pooled for pool in self.pools for pooled in pool.members if not pooled.for_handlers):
            pooled.cut_if_silent()
        (renewing,) = self.leases.members
        if renewing.timed_out:
            renewing.timed_out = False
            for each in self.handlers.members:
                self.dialect.stop_waiting(each.store.connection)

    def failed(self, error: Error) -> float:
        """Note the error, and return how long to pause before trying again."""
        if self.dialect.is_conflict(error):
            return 0.05
        now, summary = time.monotonic(), describe(error).partition("\n")[0]
        with self._lock:
            if self._down_since is None:
                self._down_since = now
                logger.error('The database "%s" is failing: %s', self.alias, summary)
            lasted = now - self._down_since
        if self.runtime.once and lasted > _ONCE_RETRY_SECONDS:
            self.runtime.fail(DispatchError(f'The database "{self.alias}" is failing: {summary}'))
        return min(0.1 + lasted / 2, 2)

    def worked(self) -> None:
        if self._down_since is not None:
            with self._lock:
                if self._down_since is not None:
                    lasted, self._down_since = time.monotonic() - self._down_since, None
                    logger.warning('The database "%s" is back after %.1f s.', self.alias, lasted)
