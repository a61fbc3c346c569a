"""The connection on which a worker's handlers run."""

from contextlib import ExitStack, suppress

from django.db import Error

from .. import compat
from ..store import Store
from ..store.pool import Pool
from .database import Database


class HandlerConnection(ExitStack):
    """It is borrowed on first use, and given back when the block ends."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self.database = database
        self.store: Store | None = None
        self._pool: Pool | None = None

    @property
    def is_the_only_one(self) -> bool:
        """Whether the rest of the dispatcher has to wait for it, as on SQLite."""
        return self._pool is self.database.claims

    def store_for(self, atomic: bool) -> Store:
        """On SQLite the two kinds of handler have different pools. It keeps a connection until the kind changes."""
        pool = self.database.handlers if atomic else self.database.autocommit_handlers
        if self.store is None or pool is not self._pool:
            self.close()
            store = self.enter_context(pool.borrow())
            self.store, self._pool = store, pool
            self.callback(self._forget)
        return self.store

    def keep_alive(self) -> None:
        """After handlers that may have run no SQL. The pool takes that for use, while the server ends idle sessions."""
        if self.store and compat.driver_of(self.store.connection) and not compat.is_usable(self.store.connection):
            with suppress(Error):
                compat.force_close(self.store.connection)

    def _forget(self) -> None:
        self.store = self._pool = None
