"""Optional bases that tell a type checker what a bus returns, and the check that the handler agrees."""

import sys
from collections.abc import Awaitable, Coroutine
from inspect import Signature, formatannotation
from types import GenericAlias, SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from ..exceptions import InvalidHandler, dotted
from ..registry import Handler
from ..registry.callables import union_members
from ..registry.handlers import COMMAND, QUERY, handlers_of

_Result_co = TypeVar("_Result_co", covariant=True)

if TYPE_CHECKING:

    class _Base(Generic[_Result_co]): ...

else:

    class _Base:
        """In place of Generic, which would make pydantic mind the order of a class's bases."""

        __slots__ = ()

        def __class_getitem__(cls, item):
            inherited = getattr(super(), "__class_getitem__", None)
            return inherited(item) if inherited else GenericAlias(cls, item)


class Command(_Base[_Result_co]):
    """With `class PlaceOrder(Command[Order])`, `command_bus.dispatch()` returns an Order. It adds no behaviour."""

    __slots__ = ()


class Query(_Base[_Result_co]):
    """With `class CountOrders(Query[int])`, `query_bus.ask()` returns an int. It adds no behaviour."""

    __slots__ = ()


def check_declared_results() -> None:
    """A type checker believes the base, and cannot see which handler a bus will call."""
    for kind, base, other in ((COMMAND, Command, Query), (QUERY, Query, Command)):
        for cls, registration in handlers_of(kind).items():
            handler = registration.handler
            if issubclass(cls, base):
                _check_result(cls, base, handler)
            elif issubclass(cls, other):
                raise InvalidHandler(
                    f"{handler.place} is a {kind} handler, but {dotted(cls)} is a {other.__name__}."
                    f" Use @{other.__name__.lower()}_handler, or the base {base.__name__}."
                )


def _check_result(cls: type, base: type, handler: Handler) -> None:
    # A decorator may return something other than the function that it wraps.
    if hasattr(handler.function, "__wrapped__"):
        return
    try:
        declared, returned = _declared(cls, base, handler), handler.annotation("return")
    except (InvalidHandler, NameError, AttributeError, TypeError):
        # One of them names what only a type checker imports.
        return
    if returned is Signature.empty or get_origin(returned) in (Awaitable, Coroutine):
        return
    # A handler of several classes returns the union of their results.
    enough = any if len(handler.classes) > 1 else all
    if not enough(_may_fit(each, declared) for each in union_members(returned)):
        raise InvalidHandler(
            f"{handler.place} returns {_shown(returned)}, but {dotted(cls)} is a {base.__name__}[{_shown(declared)}]."
            " Change one of them, so that they agree."
        )


def _declared(cls: type, base: type, handler: Handler) -> Any:
    for owner in cls.__mro__:
        for written in vars(owner).get("__orig_bases__", ()):
            if get_origin(written) is base:
                # A model is often named in quotes, since its module imports this class. The handler's has it.
                names = handler.function.__globals__ | getattr(sys.modules.get(owner.__module__), "__dict__", {})
                holder = SimpleNamespace(__annotations__={"result": get_args(written)[0]})
                return get_type_hints(holder, names)["result"]
    return Any


def _may_fit(returned: Any, declared: Any) -> bool:
    """False only where a type checker is sure to refuse it too."""
    if len(members := union_members(returned)) > 1:
        return all(_may_fit(each, declared) for each in members)
    if len(members := union_members(declared)) > 1:
        return any(_may_fit(returned, each) for each in members)
    given, wanted = _plain_class(returned), _plain_class(declared)
    if given is None or wanted is None or (wanted in (float, complex) and issubclass(given, int | float)):
        return True
    if not issubclass(given, wanted):
        return False
    arguments = get_args(returned), get_args(declared)
    if given in (list, set, frozenset, dict) and len(arguments[0]) == len(arguments[1]):
        return all(map(_may_fit, *arguments))
    return True


def _plain_class(annotation: Any) -> type | None:
    """None where being a subclass does not decide: Any, a type variable, a Literal, a protocol, a TypedDict."""
    cls = get_origin(annotation) or (type(None) if annotation is None else annotation)
    if cls is Any or not isinstance(cls, type) or hasattr(cls, "__total__") or getattr(cls, "_is_protocol", False):
        return None
    # Real files are no subclasses of typing's IO classes.
    return None if cls.__module__ == "typing" else cls


def _shown(annotation: Any) -> str:
    return "None" if annotation is type(None) else formatannotation(annotation)
