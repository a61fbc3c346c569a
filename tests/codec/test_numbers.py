"""A number that another service wrote keeps its digits, whatever kind of class reads it."""

import copy
import pickle
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from typing_extensions import TypedDict

from dirthara_messaging import message_handler
from dirthara_messaging.codec import Codec, ValueCodec
from dirthara_messaging.exceptions import UnreadableMessage
from dirthara_messaging.registry.types import MessageType
from dirthara_messaging.testing import drain_outbox
from tests.inbox.test_inbox import ListReader, take_in
from tests.transports.helpers import event

LONG = "999999999999.99999"


@dataclass
class Data:
    amount: Decimal


class Plain:
    def __init__(self, amount: Decimal):
        self.amount = amount


class Outer:
    def __init__(self, inner: list[Plain], loose: Any = None, real: float = 0):
        self.inner, self.loose, self.real = inner, loose, real


class Model(pydantic.BaseModel, strict=True):
    amount: Decimal


class Pair(NamedTuple):
    real: float
    amount: Decimal


class Entry(TypedDict):
    amount: Decimal


class Exact(pydantic.BaseModel):
    kind: Literal["exact"]
    amount: Decimal


class Rough(pydantic.BaseModel):
    kind: Literal["rough"]
    amount: float


class Tree(pydantic.BaseModel):
    children: "list[Tree]" = []
    amount: Decimal | None = None


class Money:
    def __init__(self, amount):
        self.amount = Decimal(str(amount))


def model_of(annotation, **options):
    return pydantic.create_model("Carrier", value=(annotation, pydantic.Field(**options)))


CODECS = {Money: ValueCodec(lambda money: money.amount, Money)}
AMOUNT = '{"amount": N}'
PATHS = {
    "dataclass": (Data, AMOUNT, lambda it: it.amount),
    "plain": (Plain, AMOUNT, lambda it: it.amount),
    "plain in plain": (Outer, '{"real": N, "inner": [{"amount": N}]}', lambda it: it.inner[0].amount),
    "codec": (list[Money], "[N]", lambda it: it[0].amount),
    "pydantic": (Model, AMOUNT, lambda it: it.amount),
    "pydantic in a list": (list[Model], f"[{AMOUNT}]", lambda it: it[0].amount),
    "recursive": (Tree, f'{{"children": [{AMOUNT}]}}', lambda it: it.children[0].amount),
    "root": (pydantic.RootModel[Decimal], "N", lambda it: it.root),
    "alias": (model_of(Decimal, alias="v"), '{"v": N}', lambda it: it.value),
    "alias path": (
        model_of(Decimal, validation_alias=pydantic.AliasPath("a", 1, "b")),
        '{"a": [0.5, {"b": N}]}',
        lambda it: it.value,
    ),
} | {
    f"pydantic {name}": (model_of(annotation), f'{{"value": {text}}}', lambda it, pick=pick: pick(it.value))
    for name, (annotation, text, pick) in {
        "union": (int | Decimal | None, "N", Decimal),
        "validator": (Annotated[Decimal, pydantic.BeforeValidator(lambda raw: raw)], "N", Decimal),
        "dict": (dict[str, Decimal], '{"a": N}', lambda it: it["a"]),
        "sequence": (Sequence[Decimal], "[N]", min),
        "deque": (deque[Decimal], "[N]", min),
        "tuple": (tuple[float, Decimal], "[N, N]", lambda it: it[1]),
        "long tuple": (tuple[Decimal, ...], "[0, N]", lambda it: it[1]),
        "named tuple": (Pair, "[N, N]", lambda it: it.amount),
        "dataclass": (Data, AMOUNT, lambda it: it.amount),
        "typed dict": (Entry, AMOUNT, lambda it: it["amount"]),
        "tagged union": (
            Annotated[Rough | Exact, pydantic.Field(discriminator="kind")],
            '{"kind": "exact", "amount": N}',
            lambda it: it.amount,
        ),
    }.items()
}
numbers = st.from_regex(r"-?[1-9][0-9]{0,25}(\.[0-9]{1,25})?([eE][+-]?[0-9]{1,2})?", fullmatch=True)


@pytest.mark.parametrize("path", PATHS)
@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(numbers)
@example(LONG)
@example("1.10")
@example("100.0")
def test_a_decimal_has_the_digits_that_were_written(path, number):
    annotation, text, pick = PATHS[path]
    payload = text.replace("N", number).encode()
    codec = Codec(annotation, CODECS)
    upcast = MessageType(object, "name", codec, version=2, upcast=lambda version, data: copy.deepcopy(data))
    for message in (codec.decode(payload), upcast.decode(1, payload)):
        assert pick(message).as_tuple() == Decimal(number).as_tuple()


def test_an_inbound_number_reaches_its_handler_whole(db, configure):
    amounts = []

    @message_handler
    def handle(message: Plain) -> None:
        amounts.append(str(message.amount))

    configure(SOURCES={"till": {"TRANSPORT": ListReader, "TYPES": {"job": Plain}}})
    take_in(event(1, data={"amount": "N"}).replace(b'"N"', LONG.encode()))
    drain_outbox()
    assert amounts == [LONG]


def test_an_upcast_can_compute_with_a_number_or_take_its_digits():
    def upcast(version, data):
        data = pickle.loads(pickle.dumps(data))
        return [Decimal(str(data["a"])) * 100, f"{data['a']}", data["b"] * 2]

    kind = MessageType(object, "name", Codec(list[Decimal], {}), version=2, upcast=upcast)
    assert kind.decode(1, b'{"a": %b, "b": 1.50}' % LONG.encode()) == [Decimal(LONG) * 100, Decimal(LONG), 3]


def test_fields_that_are_no_decimals_get_plain_floats():
    class Mixed(pydantic.BaseModel):
        amount: Decimal
        loose: Any
        either: float | Decimal

    codec = Codec(tuple[Any, object, Outer, Mixed], {})
    text = '[[N], N, {"inner": [], "loose": N, "real": N}, {"amount": N, "loose": N, "either": N}]'
    (loose,), anything, plain, model = codec.decode(text.replace("N", "1.10").encode())
    values = [loose, anything, plain.loose, plain.real, model.loose, model.either]
    assert [(type(value), value) for value in values] == [(float, 1.1)] * 6


def test_a_float_that_a_codec_kept_can_be_published_again():
    class Reading:
        def __init__(self, raw):
            self.raw = raw

    reading = Codec(Reading, {Reading: ValueCodec(str, Reading)}).decode(b"1.10")
    assert Codec(dict[str, float], {}).encode({"real": reading.raw}) == b'{"real":1.10}'


@pytest.mark.parametrize("cls", [Plain, Model])
def test_a_number_past_any_float_is_refused(cls):
    with pytest.raises(UnreadableMessage):
        Codec(cls, {}).decode(b'{"amount": 1e999}')
