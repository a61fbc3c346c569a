"""The dispatcher's own database connections: few, shared in turn, closed when idle, cut when silent."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from django.db import Error, connections
from django.db.backends.signals import connection_created

from .. import compat
from . import Store
from .dialects import Connection
from .writer_gaps import WriterGaps


class PooledConnection:
    """One connection, outside Django's own pool, so that the project's pool size cannot starve a lease."""

    def __init__(self, alias: str, idle_timeout: float, *, handler_seconds: float | None = None) -> None:
        connection = compat.copy_connection(connections[alias])
        self.store = Store(connection, idle_timeout, handler_seconds)
        self.for_handlers = handler_seconds is not None
        self.timeout = max(5.0, idle_timeout / 2)
        options = compat.settings_of(connection)["OPTIONS"]
        options.pop("pool", None)
        if not self.for_handlers:
            options = self.store.dialect.with_all_of_unicode(options)
        defaults = self.store.dialect.client_options(self.timeout, for_handlers=self.for_handlers)
        compat.settings_of(connection).update(OPTIONS=defaults | options, AUTOCOMMIT=True, CONN_MAX_AGE=None)
        self.busy_since: float | None = None
        self.used_at = time.monotonic()
        # Set when the server left a call unanswered, until the watchdog has seen it.
        self.timed_out = False
        connection_created.connect(self._prepare)
        if not self.for_handlers:
            compat.execute_wrappers(connection).append(self._note_statement)
        if self.store.dialect.has_one_writer:
            compat.execute_wrappers(connection).append(WriterGaps())

    def _prepare(self, connection: Connection, **_: object) -> None:
        """Also after a handler's on_commit hook has closed the connection, and Django has opened it again."""
        if connection is self.store.connection:
            self.store.dialect.remember_session(compat.driver_of(connection))
            if sql := self.store.dialect.session_settings(self.store.idle_timeout, self.store.handler_seconds):
                self.store.run(sql)

    def _note_statement(self, execute: Callable[..., Any], *arguments: object) -> Any:
        result = execute(*arguments)
        # A long transaction whose statements are answered is not silent.
        self.busy_since = self.busy_since and time.monotonic()
        return result

    @contextmanager
    def use(self) -> Iterator[Store]:
        if self.is_idle():
            self.close()
        connection = self.store.connection
        self.busy_since = time.monotonic()
        try:
            compat.connect(connection)
            yield self.store
        except Error as error:
            if not self.store.dialect.is_conflict(error):
                self.timed_out = bool(self.busy_since and time.monotonic() - self.busy_since > self.timeout * 0.9)
                self.close()
            raise
        finally:
            self.busy_since, self.used_at = None, time.monotonic()
            compat.clear_query_log(connection)

    def is_idle(self) -> bool:
        # Well before MySQL's wait_timeout, which is `idle_timeout`.
        return time.monotonic() - self.used_at > min(10, self.store.idle_timeout * 0.75)

    def cut_if_silent(self) -> None:
        since = self.busy_since
        if since and time.monotonic() - since > self.timeout:
            self.store.dialect.stop_waiting(self.store.connection)

    def close(self) -> None:
        with suppress(Error):
            compat.force_close(self.store.connection)


class Pool:
    """Lends connections first come, first served, so that no destination starves."""

    def __init__(self, alias: str, size: int, idle_timeout: float, *, handler_seconds: float | None = None) -> None:
        self.members = [PooledConnection(alias, idle_timeout, handler_seconds=handler_seconds) for _ in range(size)]
        self._free = list(self.members)
        self._waiting: deque[SimpleQueue[PooledConnection]] = deque()
        self._lock = threading.Lock()
        self._borrowed = threading.local()

    @contextmanager
    def borrow(self) -> Iterator[Store]:
        if store := getattr(self._borrowed, "store", None):
            yield store
            return
        pooled = self._take()
        try:
            with pooled.use() as self._borrowed.store:
                yield pooled.store
        except Error as error:
            if not pooled.store.dialect.is_conflict(error):
                self.close_free()
            raise
        finally:
            self._borrowed.store = None
            self._give_back(pooled)

    def close_free(self, *, only_idle: bool = False) -> None:
        """What ended one session has most likely ended the others."""
        with self._lock:
            for pooled in self._free:
                if pooled.is_idle() or not only_idle:
                    pooled.close()

    def _take(self) -> PooledConnection:
        with self._lock:
            if self._free:
                return self._free.pop()
            turn: SimpleQueue[PooledConnection] = SimpleQueue()
            self._waiting.append(turn)
        return turn.get()

    def _give_back(self, pooled: PooledConnection) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(pooled)
            else:
                self._free.append(pooled)
