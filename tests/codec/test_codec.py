import enum
from collections import OrderedDict
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from django.db import models
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from hypothesis import given, settings
from hypothesis import strategies as st

from dirthara_messaging.codec import Codec, ValueCodec
from dirthara_messaging.exceptions import InvalidMessageType, UnreadableMessage, UnserializableMessage
from tests.testapp.models import Effect


class Size(models.TextChoices):
    SMALL = "s"


class Rank(models.IntegerChoices):
    LOW = 1


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Line:
    sku: str
    price: Decimal


@dataclass(frozen=True)
class GiftLine(Line):
    note: str = ""


@attrs.define
class AttrsLine:
    sku: str


class StructLine(msgspec.Struct):
    sku: str


class TupleLine(NamedTuple):
    sku: str
    price: Decimal


class DictLine(TypedDict):
    price: Decimal


class PydanticLine(pydantic.BaseModel):
    sku: str = pydantic.Field(alias="SKU")
    price: Decimal
    weight: float | None = None


class PlainLine:
    def __init__(self, sku: str, price: Decimal, *, parts: "list[PlainLine] | None" = None):
        self.sku, self.price, self.parts = sku, price, parts

    @cached_property
    def label(self):
        return self.sku.upper()


class Ping:
    pass


def carrier(annotation):
    return make_dataclass("Carrier", [("value", annotation)])


def round_trip(annotation, value, codecs=None):
    cls = carrier(annotation)
    codec = Codec(cls, codecs or {})
    return codec.decode(codec.encode(cls(value))).value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Decimal, Decimal("1.10")),
        (UUID, uuid4()),
        (datetime, datetime(2027, 1, 2, 3, 4, 5, 678901, UTC)),
        (datetime, datetime(2027, 1, 2, 3, 4)),
        (date, date(2027, 1, 2)),
        (time, time(3, 4, 5, 6)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (Colour, Colour.RED),
        (Size, Size.SMALL),
        (Rank, Rank.LOW),
        (bytes, b"\0\xff"),
        (tuple[int, str], (1, "a")),
        (frozenset[int], frozenset({1})),
        (dict[int, Decimal], {1: Decimal("0.50")}),
        (dict[str, str], {"a\0": "b\0"}),
        (int, 2**63 + 1),
        (int, -(10**30)),
        (int | str, "5"),
        (Literal["a", "b"], "b"),
        (Any, {"a": [1, 2.5, None]}),
        (list[Line], [Line("a", Decimal("2.00"))]),
        (AttrsLine, AttrsLine("a")),
        (StructLine, StructLine("a")),
        (TupleLine, TupleLine("a", Decimal("1.0"))),
        (DictLine, {"price": Decimal("1.0")}),
        (PydanticLine | None, PydanticLine(SKU="a", price=Decimal("1.10"))),
    ],
)
def test_a_value_comes_back_equal_and_of_its_type(annotation, value):
    back = round_trip(annotation, value)
    assert back == value
    assert repr(back) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (str, mark_safe("<b>"), "<b>"),
        (str, gettext_lazy("Unknown to any catalogue"), "Unknown to any catalogue"),
        (str, Size.SMALL, "s"),
        (Size, "s", Size.SMALL),
        (int, Rank.LOW, 1),
        (float, 3, 3.0),
        (dict[str, int], OrderedDict(a=1), {"a": 1}),
    ],
)
def test_an_equal_value_arrives_as_the_declared_type(annotation, value, expected):
    assert repr(round_trip(annotation, value)) == repr(expected)


@pytest.mark.parametrize("fold", [0, 1])
def test_a_time_in_the_repeated_hour_keeps_its_instant(fold):
    moment = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Amsterdam"), fold=fold)
    assert round_trip(datetime, moment).timestamp() == moment.timestamp()


def test_a_plain_class_is_rebuilt_through_its_init():
    line = PlainLine("a", Decimal("1.10"), parts=[PlainLine("b", Decimal(2))])
    assert line.label == "A"
    codec = Codec(PlainLine, {})

    back = codec.decode(codec.encode(line))

    assert (type(back), back.sku, str(back.price), back.parts[0].price) == (PlainLine, "a", "1.10", Decimal(2))
    assert codec.decode(b'{"sku": "c", "price": "1"}').parts is None


def test_classes_without_fields_or_equality_work():
    @dataclass(eq=False)
    class Loose:
        number: int

    assert type(round_trip(Ping, Ping())) is Ping
    assert round_trip(Loose, Loose(1)).number == 1


def test_a_codec_carries_another_value_type():
    codecs = {Fraction: ValueCodec(str, Fraction)}
    assert round_trip(list[Fraction], [Fraction(1, 3)], codecs) == [Fraction(1, 3)]
    with pytest.raises(UnserializableMessage, match=r"Carrier\.value would not"):
        round_trip(Fraction, Fraction(1, 3), {Fraction: ValueCodec(float, Fraction)})


@dataclass
class Drifting:
    number: int
    calls: list[int] = field(default_factory=list)

    def __post_init__(self):
        self.calls.append(self.number)


class Forgetful:
    def __init__(self, amount: int):
        self.cents = amount


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (float, float("nan"), ""),
        (float | None, float("inf"), ""),
        (Decimal, Decimal("NaN"), ""),
        (Decimal, Decimal("sNaN"), ""),
        (str, "hunter2\ud800", ""),
        (dict[str, int], {"\ud800": 1}, "[...]"),
        (int, "12", ""),
        (int, "hunter2", ""),
        (int, None, ""),
        (int, Effect(pk=1), ""),
        (Any, Effect(pk=1), ""),
        (Any, Decimal("1.5"), ""),
        (Any, Ping(), ""),
        (dict, {"when": date(2027, 1, 2)}, "[...]"),
        (dict, {1: 2}, ""),
        (list[int], (1, 2), ""),
        (date, datetime(2027, 1, 2), ""),
        (Colour, "hunter2", ""),
        (list[Line], [Line("a", Decimal(1)), Line("b", 0.1)], "[1].price"),
        (Line, GiftLine("a", Decimal(1)), ""),
        (PlainLine, PlainLine("a", "hunter2"), ".price"),
        (PydanticLine, PydanticLine(SKU="a", price=1, weight=float("nan")), ".weight"),
        (Drifting, Drifting(1), ".calls"),
        (Forgetful, Forgetful(1), ""),
    ],
)
def test_what_would_not_come_back_is_refused_by_field_without_its_value(annotation, value, path):
    with pytest.raises(UnserializableMessage) as refusal:
        round_trip(annotation, value)
    assert f"Carrier.value{path} " in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
    assert refusal.value.__cause__ is None


def test_a_refusal_names_both_types():
    with pytest.raises(UnserializableMessage, match="is of type str, but would come back as int"):
        round_trip(int, "12")


@pytest.mark.parametrize("depth", [65, 5_000])
def test_deep_nesting_is_refused(depth):
    value = []
    for _ in range(depth):
        value = [value]
    with pytest.raises(UnserializableMessage, match="more than 64 levels"):
        round_trip(Any, value)


def test_a_value_that_contains_itself_is_refused():
    value = []
    value.append(value)
    with pytest.raises(UnserializableMessage, match="contains itself"):
        round_trip(list, value)


class Unannotated:
    def __init__(self, amount):
        self.amount = amount


@pytest.mark.parametrize(
    ("annotation", "reason"),
    [
        (Effect, "Use the primary key"),
        (list[Effect] | None, "Use the primary key"),
        (Unannotated, "parameter 'amount'"),
        (complex, "CODECS"),
        (Line | AttrsLine, "union"),
        ("Nowhere", "Nowhere"),
    ],
)
def test_a_type_that_cannot_be_stored_is_refused_up_front(annotation, reason):
    with pytest.raises(InvalidMessageType, match=reason):
        Codec(carrier(annotation), {})


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b'{"sku": "hunter2"}', "missing required field `price`"),
        (b'{"sku": "a", "price": "hunter2"}', r"Line\.price: Invalid decimal"),
        (b'{"sku": hunter2', "malformed"),
    ],
)
def test_an_unreadable_payload_is_explained_without_its_values(payload, reason):
    with pytest.raises(UnreadableMessage, match=reason) as refusal:
        Codec(Line, {}).decode(payload)
    assert "hunter2" not in str(refusal.value)


@dataclass
class Everything:
    text: str
    number: int
    real: float
    amount: Decimal
    blob: bytes
    moments: dict[int, tuple[datetime, timedelta]]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.builds(Everything, text=st.text(st.characters()), amount=st.decimals(allow_nan=False, allow_infinity=False)))
def test_any_message_comes_back_equal_or_is_refused_for_a_known_reason(message):
    codec = Codec(Everything, {})
    surrogate = any("\ud800" <= char <= "\udfff" for char in message.text)
    if surrogate or message.real - message.real != 0:
        with pytest.raises(UnserializableMessage):
            codec.encode(message)
    else:
        assert codec.decode(codec.encode(message)) == message
