"""Two things that transaction.atomic lacks: SQLite's write lock up front, and news of a rollback."""

from collections.abc import Callable

from django.db.transaction import Atomic

from ..store.dialects import Connection


class WriteTransaction(Atomic):
    """On SQLite, a transaction that reads first fails at once when another writer gets in before it writes."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.alias, savepoint=True, durable=False)
        self.connection = connection

    def __enter__(self) -> None:
        connection = self.connection
        if connection.in_atomic_block or connection.vendor != "sqlite":
            super().__enter__()
            return
        if connection.connection is None:
            # Connecting sets transaction_mode.
            connection.ensure_connection()
        mode = connection.transaction_mode
        connection.transaction_mode = "EXCLUSIVE" if mode == "EXCLUSIVE" else "IMMEDIATE"
        try:
            super().__enter__()
        finally:
            connection.transaction_mode = mode


class Outcome:
    """What becomes of the writes made at this point of an atomic block.

    It is an on_commit hook. Django calls nothing on a rollback, but it drops the hooks that were rolled back.
    """

    def __init__(self, connection: Connection, after_commit: Callable[[], None] | None = None) -> None:
        self.connection = connection
        self.committed = False
        self._after_commit = after_commit
        self._in_test_case = connection.atomic_blocks[0]._from_testcase
        connection.on_commit(self)
        self._hooks = connection.run_on_commit
        if not self._in_test_case:
            # First in line, since a hook that raises cancels those after it. TestCase finds hooks by position.
            self._hooks.insert(0, self._hooks.pop())

    def __call__(self) -> None:
        # A TestCase may run the hooks, but it still rolls back.
        if not self._in_test_case:
            self.committed = True
            if self._after_commit:
                self._after_commit()

    @property
    def rolled_back(self) -> bool:
        hooks = self.connection.run_on_commit
        # Every rollback replaces the list.
        if self.committed or hooks is self._hooks:
            return False
        if any(hook is self for _, hook, _ in hooks):
            self._hooks = hooks
            return False
        return True
