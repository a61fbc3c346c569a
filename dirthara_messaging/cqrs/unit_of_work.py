"""One command's transaction, and the checks that it passes before it may commit."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db import connections

from ..compat import WriteTransaction
from ..correlation import Cause, current_cause
from ..envelope import new_message_id
from ..exceptions import UnsavedEvents, dotted
from ..registry import Handler
from ..store.guard import TransactionGuard
from .aggregates import AggregateRoot, Recordings, current_recordings, write_events

_current: ContextVar["UnitOfWork | None"] = ContextVar("dirthara_messaging_unit", default=None)


class UnitOfWork:
    def __init__(self, using: str) -> None:
        self.connection: Any = connections[using]
        # Called after a rollback, to undo what lies outside the database.
        self.undo: list[Callable[[], None]] = []
        self._transaction = WriteTransaction(self.connection)

    def __enter__(self) -> "UnitOfWork":
        self._transaction.__enter__()
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        _current.reset(self._token)
        succeeded = False
        try:
            self._transaction.__exit__(kind, error, traceback)
            succeeded = error is None
        finally:
            if not succeeded:
                for step in reversed(self.undo):
                    step()
        if succeeded and self.undo and (outer := _current.get()) and outer.connection is self.connection:
            outer.undo += self.undo

    def run(self, handler: Handler, command: object) -> Any:
        recordings: Recordings = {}
        recordings_token = current_recordings.set(recordings)
        # A command has no row of its own. Inside a handler or another command, it keeps their correlation ids.
        cause_token = None if current_cause.get() else current_cause.set(Cause(id_ := new_message_id(), id_))
        try:
            with TransactionGuard(self.connection, handler.place) as guard:
                result = handler.call(command)
                guard.check()
            returned = result if isinstance(result, list | tuple) else (result,)
            write_events([each for each in returned if isinstance(each, AggregateRoot)], self.connection)
            if recordings:
                _require_saved(recordings, handler)
            return result
        finally:
            current_recordings.reset(recordings_token)
            if cause_token:
                current_cause.reset(cause_token)
            if recordings:
                self.undo.append(partial(_forget, recordings))


def _require_saved(recordings: Recordings, handler: Handler) -> None:
    for journal, (cls, entries) in recordings.items():
        if left := [dotted(type(entry.event)) for entry in journal.unsaved() if entry in entries]:
            raise UnsavedEvents(
                f"{handler.place} left a {dotted(cls)} holding {', '.join(dict.fromkeys(left))}, so the command was"
                " rolled back. Save the aggregate (or return a plain one), call its save_events()"
                " after a bulk operation, or drop the events with pull_domain_events()."
            )


def _forget(recordings: Recordings) -> None:
    """Drop the events that a failed command recorded, since their aggregate may still be saved later."""
    for journal, (_, entries) in recordings.items():
        journal.forget(entries)
