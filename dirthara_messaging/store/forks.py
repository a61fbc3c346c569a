"""Let a handler fork. The child gets database connections of its own, and never touches its parent's."""

import os
from contextlib import suppress
from weakref import WeakSet

from django.db import connections

from .. import compat
from .dialects import DIALECTS, Connection

# The connections that a child must leave alone.
protected: WeakSet[Connection] = WeakSet()
# In a child, its parent's connections. Freeing one would close it, which would end the parent's transaction.
_inherited: list[object] = []


def _leave_connections_to_parent() -> None:
    for connection in list(protected):
        _inherited.append((connection, compat.driver_of(connection)))
        # Or a child that outlives its parent would keep the parent's session, and its locks. SQLite has no socket.
        with suppress(Exception), open(os.devnull) as nothing:
            number = DIALECTS[connection.vendor].socket_number(compat.driver_of(connection))
            os.dup2(nothing.fileno(), number, inheritable=False)
    for connection in compat.thread_connections() if protected else ():
        if connection in protected:
            connections[connection.alias] = compat.copy_connection(connection)
    protected.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_connections_to_parent)
