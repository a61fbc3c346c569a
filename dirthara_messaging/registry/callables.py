"""A handler: what a decorated function or class takes, and how to call it."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from ..envelope import Envelope
from ..exceptions import InvalidHandler, InvalidMessageType, dotted
from ..routing import require_message_type
from .event_loop import finish

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are lazy there, and one may name a class that is defined further down.
    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature


@dataclass(frozen=True)
class Options:
    """The arguments of @message_handler and @projection_handler. None leaves the choice to the destination."""

    atomic: bool = True
    retry_schedule: tuple[float, ...] | None = None
    on_failed: "OnFailed | None" = None
    batch_size: int | None = None


class Handler:
    """A function, or a class with __call__ that is instantiated for each call.

    Its annotations are read on first use, when its module has finished loading.
    """

    options = Options()

    def __init__(self, target: Callable[..., Any], *, may_take_envelope: bool = False) -> None:
        self.target = target
        self._is_dispatched = may_take_envelope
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
        count, wanted = self._arguments()
        if not _binds(signature, is_class + count):
            raise InvalidHandler(f"{self.place} must take {wanted}.")
        self.start: Callable[..., Any] = (lambda *arguments: target()(*arguments)) if is_class else target

    def _arguments(self) -> tuple[int, str]:
        """How many it is called with, and what they are."""
        if self._is_dispatched:
            return 1 + self.takes_envelope, "the message and, if it likes, the Envelope"
        return 1, "one argument"

    @cached_property
    def takes_list(self) -> bool:
        """Whether it is a batch handler."""
        return self._is_dispatched and _is_list(self.annotation(self._parameters[0].name))

    @cached_property
    def classes(self) -> tuple[type, ...]:
        """The class, or the union's classes, in the first parameter's annotation."""
        name = self._parameters[0].name
        annotation = self.annotation(name)
        if self.takes_list:
            (annotation,) = get_args(annotation)[:1] or (Any,)
        if annotation in (inspect.Parameter.empty, Any, object):
            example = ", as in list[Reindex]" if self.takes_list else ""
            raise InvalidHandler(
                f"{self.place} must annotate its parameter {name!r} with the class it handles{example}."
            )
        try:
            return tuple(require_message_type(member) for member in union_members(annotation))
        except InvalidMessageType as error:
            raise InvalidHandler(f"{self.place} cannot handle what {name!r} is annotated with. {error}") from None

    def check_annotations(self) -> None:
        """Refuse an option or a second parameter that does not fit the first."""
        if self.options.on_failed:
            self.options.on_failed.check_annotations()
        if self.options.batch_size and not self.takes_list:
            raise InvalidHandler(
                f"{self.place} has a batch_size, but takes one message. Annotate {self._parameters[0].name!r}"
                f" as list[{self.classes[0].__name__}], or remove batch_size."
            )
        if not self.takes_envelope:
            return
        name = self._parameters[1].name
        second = self._annotation_if_known(name)
        if self.takes_list and second is Envelope:
            raise InvalidHandler(f"{self.place} takes a list of messages, so annotate {name!r} as list[Envelope].")
        if not self.takes_list and _is_list(second):
            raise InvalidHandler(f"{self.place} takes one message, so annotate {name!r} as Envelope.")

    def _annotation_if_known(self, name: str) -> Any:
        """None for one that only a type checker can resolve."""
        with suppress(Exception):
            return self.annotation(name)
        return None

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


class OnFailed(Handler):
    """What runs after a handler's row has failed for good."""

    def _arguments(self) -> tuple[int, str]:
        return 3, "the message, the Envelope and the error's text, since it is an on_failed"

    def check_annotations(self) -> None:
        for parameter in self._parameters[:2]:
            if _is_list(self._annotation_if_known(parameter.name)):
                raise InvalidHandler(
                    f"{self.place} is an on_failed, which gets one message at a time, also for a batch handler."
                    f" Remove the list from the annotation of {parameter.name!r}."
                )


def union_members(annotation: Any) -> tuple[Any, ...]:
    """Of an annotation that is no union, itself."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _is_list(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) in (list, Sequence)


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
