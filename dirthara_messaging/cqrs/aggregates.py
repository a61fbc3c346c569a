"""AggregateRoot: recorded events are unsaved state, like a changed field."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django.db import connections, router
from django.db.models import Model

from .. import compat
from ..codec.keys import Key, key_text
from ..compat import WriteTransaction
from ..exceptions import ConfigurationError, InvalidMessageType, InvalidOption, UnsavedEvents, dotted
from ..registry.types import default_name
from ..store.databases import open_transaction
from ..store.dialects import Connection
from .journal import Entry, Journal, write_journals

# What the running command has recorded, and on an aggregate of which class.
Recordings = dict[Journal, tuple[type, set[Entry]]]
current_recordings: ContextVar[Recordings | None] = ContextVar("dirthara_messaging_recordings", default=None)


class AggregateRoot:
    """A base for models and plain classes. For a model, list it first: `class Order(AggregateRoot, models.Model)`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, Model) and cls.__mro__.index(Model) < cls.__mro__.index(AggregateRoot):
            raise ConfigurationError(
                f"{dotted(cls)} lists AggregateRoot after its model base, so save() would skip its events."
                f" List it first: class {cls.__name__}(AggregateRoot, ...)."
            )

    @cached_property
    def _journal(self) -> Journal:
        return Journal()

    def record_event(self, event: object) -> None:
        """Keep the event until the aggregate is saved, deleted, or returned by a command's handler."""
        if isinstance(event, type):
            raise InvalidMessageType(f"{dotted(event)} is a class. Record an instance of it.")
        entry = self._journal.record(event)
        if (recordings := current_recordings.get()) is not None:
            recordings.setdefault(self._journal, (type(self), set()))[1].add(entry)

    def pull_domain_events(self) -> list[Any]:
        """Take the unsaved events, oldest first. They are now the caller's to dispatch or to drop."""
        return self._journal.pull()

    def save_events(self, using: str | None = None) -> None:
        """Write the unsaved events alone, in the open transaction: after a bulk operation, or for a plain class."""
        save_events([self], using)

    def aggregate_key(self) -> Key | None:
        """The key of this aggregate's events, which keeps them in order."""
        if isinstance(self, Model):
            # A proxy and a child table are the same aggregate as the row that they extend.
            root = compat.root_model(type(self))
            return f"{root._meta.label}:{key_text(self._meta.pk.to_python(self.pk), 'The primary key')}"
        identity = key_text(getattr(self, "id", None), f"The id of {dotted(type(self))}")
        return f"{default_name(type(self))}:{identity}" if identity else default_name(type(self))

    # Hidden from type checkers, which should see Model's own signatures, and none on a plain class.
    if not TYPE_CHECKING:

        def save(self, *args, **kwargs):
            with _writing_events(self, kwargs.get("using")):
                return super().save(*args, **kwargs)

        def delete(self, *args, **kwargs):
            with _writing_events(self, args[0] if args else kwargs.get("using")):
                if isinstance(self, Model):
                    # Deleting clears the primary key.
                    self._key_when_deleted = self.aggregate_key()
                return super().delete(*args, **kwargs)

        # Keeps templates from calling them.
        save.alters_data = delete.alters_data = save_events.alters_data = pull_domain_events.alters_data = True

        def refresh_from_db(self, using=None, fields=None, *args, **kwargs):
            drops_events = fields is None and _holds_events(self)
            if drops_events and current_recordings.get() is not None:
                raise UnsavedEvents(
                    f"refresh_from_db() would drop the unsaved events of a {dotted(type(self))}."
                    " Save it first, name the fields to refresh, or drop them with pull_domain_events()."
                )
            super().refresh_from_db(using, fields, *args, **kwargs)
            if drops_events:
                self._journal.pull()


def save_events(aggregates: Iterable[AggregateRoot], using: str | None = None) -> None:
    """Write the unsaved events of many aggregates together, in the open transaction, as after bulk_create()."""
    if not isinstance(aggregates, Iterable):
        raise InvalidOption("save_events() takes an iterable of aggregates. For one, call its own save_events().")
    by_connection = defaultdict(list)
    for each in aggregates:
        if not isinstance(each, AggregateRoot):
            raise InvalidOption(f"save_events() was given a {dotted(type(each))}, which is no AggregateRoot.")
        if _holds_events(each):
            connection = open_transaction(_database_of(each, using) if isinstance(each, Model) else using)
            by_connection[connection].append(each)
    for connection, group in by_connection.items():
        # The events are written whole or not at all, so an atomic block needs no further savepoint.
        with nullcontext() if compat.in_atomic_block(connection) else WriteTransaction(connection):
            write_events(group, connection)


def write_events(aggregates: Iterable[AggregateRoot], connection: Connection) -> None:
    """Inside an atomic block."""
    if keys := {each._journal: key_text(_key_of(each), "key=") for each in aggregates if _holds_events(each)}:
        write_journals(keys, connection)


def _holds_events(aggregate: AggregateRoot) -> bool:
    return "_journal" in vars(aggregate) and bool(aggregate._journal.unsaved())


def _key_of(aggregate: Any) -> Any:
    if isinstance(aggregate, Model) and (aggregate._state.adding or aggregate.pk is None):
        if "_key_when_deleted" in vars(aggregate):
            return vars(aggregate)["_key_when_deleted"]
        raise UnsavedEvents(f"A {dotted(type(aggregate))} holds events, but it has no row. Save it first.")
    return aggregate.aggregate_key()


def _database_of(model: Model, using: str | None) -> str:
    return using or router.db_for_write(type(model), instance=model)


@contextmanager
def _writing_events(aggregate: Any, using: str | None) -> Iterator[None]:
    """Around save() or delete(), whose signal receivers may record more events."""
    if not isinstance(aggregate, Model):
        yield
        return
    connection = connections[_database_of(aggregate, using)]
    root: Any = aggregate
    # With no events to write, an open transaction needs no savepoint.
    skip_savepoint = (
        compat.in_atomic_block(connection) and compat.in_transaction(connection) and not _holds_events(root)
    )
    with nullcontext() if skip_savepoint else WriteTransaction(connection):
        yield
        write_events([root], connection)
