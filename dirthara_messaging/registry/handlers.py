"""The four decorators, and the list of all that they registered."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

from django.db import connections

from .. import conf
from ..conf.parse import short_name
from ..conf.problems import suggest
from ..envelope import Envelope
from ..exceptions import DuplicateHandler, InvalidHandler, dotted
from ..schema import LOCAL, PROJECTION_PREFIX
from .callables import Handler, Options
from .options import read_options

_Target = TypeVar("_Target", bound=Callable[..., Any])
_Schedule = Sequence[float | timedelta]
_OnFailed = Callable[[Any, Envelope, str], object] | type

# The kinds of handler that a bus calls at once, and how each is called.
COMMAND, QUERY = "command", "query"
SENT_WITH = {COMMAND: "command_bus.dispatch()", QUERY: "query_bus.ask()"}


class Registration(NamedTuple):
    # COMMAND, QUERY, or the name of the destination that calls the handler.
    kind: str
    handler: Handler
    priority: int = 0
    using: str | None = None


registrations: list[Registration] = []


def _register(
    kind: str, target: _Target, options: Options | None = None, *, priority: int = 0, using: str | None = None
) -> _Target:
    """Decorating one function twice registers it once, with the later options."""
    new = Registration(kind, Handler(target, may_take_envelope=kind not in SENT_WITH), priority, using)
    if options:
        new.handler.options = options
    same = (at for at, known in enumerate(registrations) if known.kind == kind and known.handler.target == target)
    at = next(same, len(registrations))
    registrations[at : at + 1] = [new]
    conf.reset()
    return target


@overload
def message_handler(
    target: _Target,
    *,
    atomic: bool = True,
    retry_schedule: _Schedule | None = None,
    on_failed: _OnFailed | None = None,
    batch_size: int | None = None,
) -> _Target: ...
@overload
def message_handler(
    *,
    atomic: bool = True,
    retry_schedule: _Schedule | None = None,
    on_failed: _OnFailed | None = None,
    batch_size: int | None = None,
) -> Callable[[_Target], _Target]: ...
def message_handler(
    target: Any = None,
    *,
    atomic: bool = True,
    retry_schedule: _Schedule | None = None,
    on_failed: _OnFailed | None = None,
    batch_size: int | None = None,
) -> Any:
    """Make this the one handler of the class that its first parameter is annotated with.

    `atomic=False` runs it in autocommit, at least once. `retry_schedule` replaces the destination's.
    `on_failed(message, envelope, error)` runs after a row has failed for good.
    A handler whose annotation is a list gets up to `batch_size` messages in one call.
    """

    def register(target: _Target) -> _Target:
        return _register(LOCAL, target, read_options(dotted(target), atomic, retry_schedule, on_failed, batch_size))

    return register if target is None else register(target)


def projection_handler(
    name: str,
    *,
    priority: int = 0,
    atomic: bool = True,
    retry_schedule: _Schedule | None = None,
    on_failed: _OnFailed | None = None,
    batch_size: int | None = None,
) -> Callable[[_Target], _Target]:
    """Add a handler to a projection. Its handlers for one event run in order, highest priority first.

    The other options are those of @message_handler, but a projection is always atomic.
    """
    try:
        destination = PROJECTION_PREFIX + short_name(name)
    except ValueError as expected:
        raise InvalidHandler(
            f'@projection_handler needs a name of {expected}, as in @projection_handler("order_summary").'
        ) from None

    def register(target: _Target) -> _Target:
        options = read_options(dotted(target), atomic, retry_schedule, on_failed, batch_size)
        if not options.atomic:
            raise InvalidHandler(
                f"{dotted(target)} belongs to a projection, which applies each event once and so needs its"
                " transaction. Remove atomic=False, or have it publish a message to a @message_handler(atomic=False)."
            )
        return _register(destination, target, options, priority=priority)

    return register


@overload
def command_handler(target: _Target, /, *, using: str | None = None) -> _Target: ...
@overload
def command_handler(*, using: str | None = None) -> Callable[[_Target], _Target]: ...
def command_handler(target: Any = None, /, *, using: str | None = None) -> Any:
    """Make this the one handler of the command that its parameter is annotated with.

    `using` is the database of its transaction, its idempotency keys and its events.
    """
    register = partial(_register, COMMAND, using=using)
    return register if target is None else register(target)


def query_handler(target: _Target) -> _Target:
    """Make this the one handler of the query that its parameter is annotated with."""
    return _register(QUERY, target)


def handlers_by_destination() -> dict[str, dict[type, list[Handler]]]:
    destinations = dict.fromkeys([LOCAL, *(each.kind for each in _by_priority() if each.kind not in SENT_WITH)])
    return {
        name: {cls: [each.handler for each in found] for cls, found in _by_class(name).items()} for name in destinations
    }


@conf.from_settings
def handlers_of(kind: str) -> dict[type, Registration]:
    """The one handler of each command, or of each query."""
    table = {cls: only for cls, (only,) in _by_class(kind).items()}
    for each in table.values():
        if each.using is not None and each.using not in connections:
            raise InvalidHandler(
                f'{each.handler.place} has using="{each.using}", which is not in Django\'s DATABASES.'
                f" {suggest(each.using, connections)}"
            )
    return table


def _by_priority() -> list[Registration]:
    return sorted(registrations, key=lambda each: -each.priority)


def _by_class(kind: str) -> dict[type, list[Registration]]:
    """Only a projection may have several handlers for one class."""
    table: dict[type, list[Registration]] = {}
    for each in _by_priority():
        if each.kind != kind:
            continue
        for cls in each.handler.classes:
            if cls in table and kind in (LOCAL, COMMAND, QUERY):
                clash = f"{dotted(cls)} has two handlers, {table[cls][0].handler.place} and {each.handler.place}."
                if kind == LOCAL:
                    raise DuplicateHandler(f"{clash} Remove one, or make it an event with a projection for each.")
                raise DuplicateHandler(f"The {kind} {clash} Remove one.")
            for other in table.get(cls, ()):
                _require_agreement(cls, other.handler, each.handler)
            table.setdefault(cls, []).append(each)
        each.handler.check_annotations()
    return table


def _require_agreement(cls: type, one: Handler, other: Handler) -> None:
    """A projection's handlers of one event share its row, and fail together."""
    for option in ("retry_schedule", "on_failed"):
        if getattr(one.options, option) is not None and getattr(other.options, option) is not None:
            raise InvalidHandler(
                f"{one.place} and {other.place} handle {dotted(cls)} in one transaction, and both set {option}."
                " Keep it on one of them, or give each a projection of its own."
            )
