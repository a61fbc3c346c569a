from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, NamedTuple
from uuid import UUID, uuid4

import attrs
import msgspec
import pydantic
import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import QueryDict
from hypothesis import given, settings
from hypothesis import strategies as st

from dirthara_messaging.codec.keys import canonical
from dirthara_messaging.cqrs import IdempotencyKey, command_bus, command_handler
from dirthara_messaging.cqrs.checks import validate_handlers
from dirthara_messaging.exceptions import IdempotencyConflict, InvalidIdempotencyKey
from dirthara_messaging.testing.stores import at_once
from tests.support.processes import child_environment
from tests.testapp.models import Effect

from .app.models import Order

Key = Annotated[str, IdempotencyKey]


def handle(*classes):
    for cls in classes:

        def handler(command):
            return Effect.objects.create(number=0).id

        handler.__annotations__ = {"command": cls, "return": int}
        command_handler(handler)


def runs(*commands):
    return len({command_bus.dispatch(command) for command in commands})


@dataclass
class Pair:
    first: Key
    second: Annotated[str | None, IdempotencyKey]
    data: Any = None
    sent_at: object = field(default_factory=uuid4, compare=False)


@dataclass
class ByMethod:
    key: Any
    data: Any = None

    def idempotency_key(self):
        return self.key


class Inheriting(ByMethod):
    pass


@attrs.define
class WithAttrs:
    key: Key
    data: int


class WithStruct(msgspec.Struct):
    key: Key
    data: int


class WithPydantic(pydantic.BaseModel):
    key: Key
    data: int


class WithTuple(NamedTuple):
    key: Key
    data: int


class Plain:
    def __init__(self, key: Key, data: int) -> None:
        self.key, self.data = key, data


@pytest.mark.parametrize("cls", [WithAttrs, WithStruct, WithPydantic, WithTuple, Plain])
def test_any_kind_of_class_can_mark_fields(db, cls):
    handle(cls)

    assert runs(cls(key="a", data=1), cls(key="a", data=1), cls(key="b", data=1)) == 2
    with pytest.raises(IdempotencyConflict, match="same fields key, but other data"):
        runs(cls(key="a", data=2))
    assert Effect.objects.count() == 2


def test_types_and_field_boundaries_keep_concurrent_keys_apart(transactional_db):
    namesake = type("ByMethod", (ByMethod,), {"__module__": "tests.cqrs.elsewhere"})
    handle(Pair, ByMethod, Inheriting, namesake)
    commands = [Pair("a:b", "c"), Pair("a", "b:c"), ByMethod("k"), Inheriting("k"), namesake("k")]

    results = at_once(11, lambda number: command_bus.dispatch([*commands, *commands, ByMethod("")][number]))

    assert results[:5] == results[5:10]
    assert sorted(results[:5]) == sorted(Effect.objects.values_list("id", flat=True))
    assert isinstance(results[10], InvalidIdempotencyKey)


def test_a_key_method_alone_decides(db):
    handle(ByMethod)
    assert runs(ByMethod("k", 1), ByMethod("k", object())) == 1


def test_none_means_no_check(db):
    handle(ByMethod, Pair)
    assert runs(ByMethod(None), ByMethod(None), Pair("a", None), Pair("a", None)) == 4


@pytest.mark.parametrize("key", ["", "  ", b"", (), ("a", ""), (None, 1), 1.5, object(), Order(pk=1)])
def test_an_empty_or_unusable_key_is_refused_before_the_handler_runs(db, key):
    handle(ByMethod)
    with pytest.raises(InvalidIdempotencyKey, match=r"ByMethod\.idempotency_key"):
        runs(ByMethod(key))
    assert not Effect.objects.exists()


def test_a_key_as_text_is_the_same_key(db):
    cls = make_dataclass("Typed", [("n", Annotated[int, IdempotencyKey]), ("id", Annotated[UUID, IdempotencyKey])])
    handle(cls)
    request = uuid4()
    assert runs(cls(5, request), cls("5", str(request).upper()), cls(" 5 ", request.hex)) == 1


def test_other_fields_compare_by_value(db):
    handle(Pair)
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    same = [noon, Decimal("1.10"), Order(pk=1)], [noon.astimezone(timezone(timedelta(hours=2))), 1.1, Order(pk=1)]
    assert runs(*(Pair("a", "b", data) for data in same), Pair("c", "d", QueryDict("x=1&x=2"))) == 2

    with pytest.raises(IdempotencyConflict):
        runs(Pair("c", "d", QueryDict("x=3&x=2")))
    for data in (SimpleUploadedFile("a.txt", b"x"), Order(), lambda: 1):
        with pytest.raises(InvalidIdempotencyKey, match=r"Pair\.data holds"):
            runs(Pair("e", "f", data))


@pytest.mark.parametrize("annotation", [float, Any, Order, tuple[str, float], type])
def test_a_marked_field_of_an_unusable_type_stops_start_up(annotation):
    handle(make_dataclass("Bad", [("key", Annotated[annotation, IdempotencyKey])]))
    with pytest.raises(InvalidIdempotencyKey, match=r"Bad\.key is marked"):
        validate_handlers()


def test_a_field_that_only_looks_like_a_key_stops_start_up():
    handle(make_dataclass("Bad", [("idempotency_key", str)]))
    with pytest.raises(InvalidIdempotencyKey, match="neither a method nor marked"):
        validate_handlers()


@dataclass
class Unordered:
    tags: Annotated[frozenset[str], IdempotencyKey]
    data: dict[str, set[str]]

    @classmethod
    def of(cls, words):
        return cls(frozenset(words), {word: set(words) for word in words})


def test_dicts_and_sets_in_another_order_and_process_are_the_same_command(transactional_db):
    code = (
        "import django; django.setup(); from tests.cqrs.test_keys import *; handle(Unordered);"
        "print(command_bus.dispatch(Unordered.of('hgfedcba')))"
    )
    environment = child_environment() | {"PYTHONHASHSEED": str(os.getpid())}
    handle(Unordered)
    with subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE) as other:
        ours = command_bus.dispatch(Unordered.of("abcdefgh"))
        assert int(other.communicate(timeout=90)[0]) == ours == Effect.objects.get().id


text = st.text('a:,"[]{}<>\\\n', max_size=2)
values = st.recursive(
    st.none() | text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(text, inner, max_size=2) | st.frozensets(text),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(values, values)
def test_two_values_have_one_text_exactly_when_they_are_equal(one, other):
    assert (canonical(one, {}) == canonical(other, {})) == (one == other)


def test_the_text_that_stored_keys_hash_never_changes():
    value = [Decimal("1.10"), {"b": None, "a": {2, 1}}, UUID(int=1), True, b"\xff", WithStruct("é", 100)]
    assert canonical(value, {}) == (
        '["1.1",{"a":<"1","2">,"b":null},"00000000-0000-0000-0000-000000000001",true,"ff",'
        'WithStruct{"data":"100","key":"\\u00e9"}]'
    )


@pytest.mark.parametrize("slots", [False, True])
def test_the_mark_as_a_default_value_stops_start_up(slots):
    @dataclass(slots=slots)
    class Book:
        request_id: int = IdempotencyKey

    def book(command) -> None: ...

    book.__annotations__["command"] = Book
    command_handler(book)
    with pytest.raises(InvalidIdempotencyKey, match="request_id has IdempotencyKey as its default"):
        validate_handlers()
