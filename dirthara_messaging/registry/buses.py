"""The decorators of commands and queries, and the one handler that each class has."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from django.db import connections

from .. import conf
from ..conf.problems import suggest
from ..exceptions import DuplicateHandler, HandlerNotFound, InvalidHandler, dotted
from .catalog import get_catalog
from .handlers import Handler

_Target = TypeVar("_Target", bound=Callable[..., Any])

COMMAND, QUERY = "command", "query"
SENT_WITH = {COMMAND: "command_bus.dispatch()", QUERY: "query_bus.ask()"}


class Registration(NamedTuple):
    handler: Handler
    using: str | None


# By kind and target, so that decorating one function twice registers it once.
registrations: dict[tuple[str, object], Registration] = {}


def _register(kind: str, target: _Target, using: str | None = None) -> _Target:
    registrations[kind, target] = Registration(Handler(target), using)
    conf.reset()
    return target


@overload
def command_handler(target: _Target, /, *, using: str | None = None) -> _Target: ...
@overload
def command_handler(*, using: str | None = None) -> Callable[[_Target], _Target]: ...
def command_handler(target: Any = None, /, *, using: str | None = None) -> Any:
    """Make this the one handler of the command that its parameter is annotated with.

    `using` is the database of its transaction, its idempotency keys and its events.
    """
    if target is None:
        return lambda target: _register(COMMAND, target, using)
    return _register(COMMAND, target, using)


def query_handler(target: _Target) -> _Target:
    """Make this the one handler of the query that its parameter is annotated with."""
    return _register(QUERY, target)


@conf.from_settings
def handlers_of(kind: str) -> dict[type, Registration]:
    table: dict[type, Registration] = {}
    for (its_kind, _), registration in registrations.items():
        if its_kind != kind:
            continue
        handler, using = registration
        if using is not None and using not in connections:
            raise InvalidHandler(
                f'{handler.place} has using="{using}", which is not in Django\'s DATABASES.'
                f" {suggest(using, connections)}"
            )
        for cls in handler.classes:
            if cls in table:
                raise DuplicateHandler(
                    f"The {kind} {dotted(cls)} has two handlers, {table[cls].handler.place} and {handler.place}."
                    " Remove one."
                )
            table[cls] = registration
    return table


def unhandled(kind: str, value: object) -> HandlerNotFound:
    if isinstance(value, type):
        return HandlerNotFound(f"{dotted(value)} is a class. Give {SENT_WITH[kind]} an instance of it.")
    cls, other = type(value), QUERY if kind == COMMAND else COMMAND
    if cls in handlers_of(other):
        return HandlerNotFound(f"{dotted(cls)} is a {other}, not a {kind}. Send it with {SENT_WITH[other]}.")
    if get_catalog().is_event(cls):
        return HandlerNotFound(f"{dotted(cls)} is an event, not a {kind}. Send it with event_bus.dispatch().")
    text = (
        f"{dotted(cls)} has no handler. Write a @{kind}_handler for it in the module `messaging` of an installed app."
    )
    if base := next((base for base in cls.__mro__ if base in handlers_of(kind)), None):
        text += f" The handler of {dotted(base)} does not cover its subclasses."
    return HandlerNotFound(text)
