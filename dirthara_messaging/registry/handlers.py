"""Handlers: what a decorated function or class takes, and the two decorators of local delivery."""

import inspect
import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace, UnionType
from typing import Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from .. import conf
from ..conf.parse import short_name
from ..exceptions import DuplicateHandler, InvalidHandler, InvalidMessageType, dotted
from ..routing import require_message_type
from ..schema import LOCAL, PROJECTION_PREFIX
from .event_loop import finish

_Target = TypeVar("_Target", bound=Callable[..., Any])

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
        """One annotation alone, so that the others may name what only a type checker imports."""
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
    destination: str
    priority: int
    handler: Handler


registrations: list[Registration] = []


def _register(destination: str, priority: int, target: _Target) -> _Target:
    if not any(known.destination == destination and known.handler.target is target for known in registrations):
        registrations.append(Registration(destination, priority, Handler(target, may_take_envelope=True)))
        conf.reset()
    return target


def message_handler(target: _Target) -> _Target:
    """Make this the one handler of the class that its first parameter is annotated with."""
    return _register(LOCAL, 0, target)


def projection_handler(name: str, *, priority: int = 0) -> Callable[[_Target], _Target]:
    """Add a handler to a projection. Its handlers for one event run by falling priority."""
    try:
        destination = PROJECTION_PREFIX + short_name(name)
    except ValueError as expected:
        raise InvalidHandler(
            f'@projection_handler needs a name of {expected}, as in @projection_handler("order_summary").'
        ) from None
    return lambda target: _register(destination, priority, target)


def handlers_by_destination() -> dict[str, dict[type, list[Handler]]]:
    table: dict[str, dict[type, list[Handler]]] = {LOCAL: {}}
    for destination, _, handler in sorted(registrations, key=lambda registration: -registration.priority):
        for cls in handler.classes:
            known = table.setdefault(destination, {}).setdefault(cls, [])
            if known and destination == LOCAL:
                raise DuplicateHandler(
                    f"{dotted(cls)} has two handlers, {known[0].place} and {handler.place}. "
                    "Remove one, or make it an event with a projection for each."
                )
            known.append(handler)
    return table
