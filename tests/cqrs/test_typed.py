"""The bases Command and Query while the program runs. tests/docs/test_types.py asks the type checkers."""

import pickle
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import wraps
from io import StringIO
from typing import IO, Annotated, Any, Generic, Literal, NewType, Protocol, TypedDict, TypeVar

import attrs
import msgspec
import pydantic
import pytest

from dirthara_messaging.cqrs import Command, IdempotencyKey, Query, command_bus, command_handler, query_handler
from dirthara_messaging.cqrs.checks import validate_handlers
from dirthara_messaging.exceptions import IdempotencyConflict, InvalidHandler

from .app.models import Order, RushOrder

T = TypeVar("T")


def define(kind, *marker):
    """Classes of one name, as if the base were added in a later release."""
    if kind == "msgspec":

        class Pay(msgspec.Struct, *marker, frozen=True):
            request: Annotated[str, IdempotencyKey]
            amount: int

        return Pay
    bases = {"pydantic": (pydantic.BaseModel, *marker), "pydantic last": (*marker, pydantic.BaseModel)}

    class Pay(*bases.get(kind, marker)):
        request: Annotated[str, IdempotencyKey]
        amount: int

    decorators = {"dataclass": dataclass(frozen=True, slots=True), "attrs": attrs.frozen}
    return decorators[kind](Pay) if kind in decorators else Pay


@pytest.mark.django_db
@pytest.mark.parametrize("kind", ["dataclass", "attrs", "msgspec", "pydantic", "pydantic last"])
def test_adding_the_base_keeps_stored_keys_and_fingerprints(kind):
    before, after, calls = define(kind), define(kind, Command[int]), []

    @command_handler
    def pay(command: before | after) -> int:
        calls.append(command)
        return command.amount

    validate_handlers()
    assert command_bus.dispatch(before(request="a", amount=5)) == 5
    assert command_bus.dispatch(after(request="a", amount=5)) == 5
    assert len(calls) == 1
    with pytest.raises(IdempotencyConflict):
        command_bus.dispatch(after(request="a", amount=6))
    assert hasattr(after(request="a", amount=5), "__dict__") == hasattr(calls[0], "__dict__")


class Fetch(Query[T], pydantic.BaseModel, Generic[T]):
    default: T


def test_a_generic_pydantic_model_still_takes_its_parameter():
    assert pickle.loads(pickle.dumps(Fetch(default=1))).default == 1
    with pytest.raises(pydantic.ValidationError):
        Fetch[int](default="text")


class Named(Protocol):
    name: str


class Totals(TypedDict):
    count: int


def start_with(declared, returned, base=Query, decorate=lambda function: function):
    class Parent(base[declared]): ...

    class Ask(Parent): ...

    def answer(query: Ask) -> returned: ...

    query_handler(decorate(answer))
    validate_handlers()


@pytest.mark.parametrize(
    ("declared", "returned"),
    [
        (None, None),
        (Order, RushOrder),
        ("Order", Order),
        (Order | None, Order),
        (float, int),
        (object, str),
        (Sequence[Order], list[RushOrder]),
        (list[int | None], list[int | None]),
        (tuple[int, ...], tuple[int, int]),
        (int, Any),
        (Any, int),
        (T, int),
        (int, Literal[1]),
        (int, NewType("Id", int)),
        (int, Awaitable[int]),
        (Named, Order),
        (Totals, Totals),
        (IO[str], StringIO),
        ("OnlyForTypeCheckers", int),
        (int, "OnlyForTypeCheckers"),
    ],
    ids=str,
)
def test_a_result_that_may_fit_starts(declared, returned):
    start_with(declared, returned)


@pytest.mark.parametrize(
    ("declared", "returned"),
    [(int, str), (None, int), (Order, Order | None), (RushOrder, Order), ("Order", int), (list[int], list[str])],
    ids=str,
)
def test_a_result_that_cannot_fit_stops_start_up(declared, returned):
    with pytest.raises(InvalidHandler, match=r"answer returns .+, but .+Ask is a Query\[.+\]\. Change one"):
        start_with(declared, returned)


def test_a_decorator_may_change_the_result():
    start_with(str, int, decorate=lambda function: wraps(function)(lambda query: str(function(query))))


def test_a_handler_of_several_classes_returns_their_union():
    class Count(Query[int]): ...

    class Name(Query[str]): ...

    @query_handler
    async def answer(query: Count | Name) -> int | str: ...

    validate_handlers()


def test_a_command_with_a_query_handler_stops_start_up():
    with pytest.raises(InvalidHandler, match=r"is a Command\. Use @command_handler, or the base Query"):
        start_with(int, int, base=Command)
