"""Handlers: what a decorated function or class takes, the four decorators, and the list of all that they registered."""

import inspect
import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace, UnionType
from typing import Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints, overload

from django.db import connections

from .. import conf
from ..conf.parse import short_name
from ..conf.problems import suggest
from ..exceptions import DuplicateHandler, InvalidHandler, InvalidMessageType, dotted
from ..routing import require_message_type
from ..schema import LOCAL, PROJECTION_PREFIX
from .event_loop import finish

_Target = TypeVar("_Target", bound=Callable[..., Any])

# The kinds of handler that a bus calls at once, and how each is called.
COMMAND, QUERY = "command", "query"
SENT_WITH = {COMMAND: "command_bus.dispatch()", QUERY: "query_bus.ask()"}

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are lazy there, and one may name a class that is defined further down.
    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature


class Handler:
    """A function, or a class with __call__ that is instantiated for each call.

    Its annotations are read on first use, when its module has finished loading.
    """

    def __init__(self, target: Callable[..., Any], *, may_take_envelope: bool = False) -> None:
        self.target = target
        self.place = dotted(target)
        is_class = isinstance(target, type)
        self.function: Any = target if inspect.isroutine(target) else getattr(target, "__call__", None)  # noqa: B004
        if not inspect.isfunction(self.function) and not inspect.ismethod(self.function):
            raise InvalidHandler(f"{self.place} must be a function, or a class with a __call__ method.")
        inner = inspect.unwrap(self.function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise InvalidHandler(f"{self.place} is a generator, so calling it runs nothing. Remove the yield.")
        if is_class and not _binds(_signature(target), 0):
            raise InvalidHandler(f"{self.place} is built without arguments. Give its __init__ defaults.")
        signature = _signature(self.function)
        self._parameters = list(signature.parameters.values())[is_class:]
        second = self._parameters[1] if may_take_envelope and len(self._parameters) > 1 else None
        self.takes_envelope = second is not None and (
            second.default is second.empty or "Envelope" in str(second.annotation)
        )
        if not _binds(signature, is_class + 1 + self.takes_envelope):
            allowed = "the message and, if it likes, the Envelope" if may_take_envelope else "one argument"
            raise InvalidHandler(f"{self.place} must take {allowed}.")
        self.start: Callable[..., Any] = (lambda *arguments: target()(*arguments)) if is_class else target

    @cached_property
    def classes(self) -> tuple[type, ...]:
        """The class, or the union's classes, in the first parameter's annotation."""
        name = self._parameters[0].name
        annotation = self.annotation(name)
        if annotation in (inspect.Parameter.empty, Any, object):
            raise InvalidHandler(f"{self.place} must annotate its parameter {name!r} with the class it handles.")
        members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
        try:
            return tuple(require_message_type(member) for member in members)
        except InvalidMessageType as error:
            raise InvalidHandler(f"{self.place} cannot handle what {name!r} is annotated with. {error}") from None

    def annotation(self, name: str) -> Any:
        """Resolve only this annotation. The others may name a class that only a type checker imports."""
        signature = _signature(self.function)
        written = signature.return_annotation if name == "return" else signature.parameters[name].annotation
        if written is signature.empty:
            return written
        try:
            holder = SimpleNamespace(__annotations__={name: written})
            return get_type_hints(holder, inspect.unwrap(self.function).__globals__)[name]
        except (NameError, AttributeError) as error:
            raise InvalidHandler(
                f"{self.place} has an annotation for {name!r} that cannot be resolved: {error}. "
                "Import the class at the top of the module, outside TYPE_CHECKING."
            ) from None

    def call(self, *arguments: object) -> Any:
        return finish(self.start(*arguments))


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


class Registration(NamedTuple):
    # COMMAND, QUERY, or the name of the destination that calls the handler.
    kind: str
    handler: Handler
    priority: int = 0
    using: str | None = None


registrations: list[Registration] = []


def _register(kind: str, target: _Target, *, priority: int = 0, using: str | None = None) -> _Target:
    """Decorating one function twice registers it once, with the later options."""
    new = Registration(kind, Handler(target, may_take_envelope=kind not in SENT_WITH), priority, using)
    same = (at for at, known in enumerate(registrations) if known.kind == kind and known.handler.target == target)
    at = next(same, len(registrations))
    registrations[at : at + 1] = [new]
    conf.reset()
    return target


def message_handler(target: _Target) -> _Target:
    """Make this the one handler of the class that its first parameter is annotated with."""
    return _register(LOCAL, target)


def projection_handler(name: str, *, priority: int = 0) -> Callable[[_Target], _Target]:
    """Add a handler to a projection. Its handlers for one event run in order, highest priority first."""
    try:
        destination = PROJECTION_PREFIX + short_name(name)
    except ValueError as expected:
        raise InvalidHandler(
            f'@projection_handler needs a name of {expected}, as in @projection_handler("order_summary").'
        ) from None
    return lambda target: _register(destination, target, priority=priority)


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
        for cls in each.handler.classes if each.kind == kind else ():
            if cls in table and kind in (LOCAL, COMMAND, QUERY):
                clash = f"{dotted(cls)} has two handlers, {table[cls][0].handler.place} and {each.handler.place}."
                if kind == LOCAL:
                    raise DuplicateHandler(f"{clash} Remove one, or make it an event with a projection for each.")
                raise DuplicateHandler(f"The {kind} {clash} Remove one.")
            table.setdefault(cls, []).append(each)
    return table
