import json
from collections import deque
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

import pydantic
import pytest
from pydantic import AliasChoices, BaseModel, Field, SecretBytes, SecretStr
from pydantic.alias_generators import to_camel

from dirthara_messaging.codec import Codec, ValueCodec
from dirthara_messaging.exceptions import UnserializableMessage

from .test_codec import carrier, round_trip


@pytest.mark.parametrize(
    ("options", "config", "written"),
    [
        ({"serialization_alias": "out"}, {}, "out"),
        ({"serialization_alias": "out"}, {"extra": "forbid", "strict": True}, "out"),
        ({"serialization_alias": "out"}, {"extra": "allow"}, "out"),
        ({"validation_alias": "in"}, {}, "order_id"),
        ({"validation_alias": "in"}, {"validate_by_alias": False, "validate_by_name": True}, "order_id"),
        ({"validation_alias": AliasChoices("a", "b"), "serialization_alias": "out"}, {}, "out"),
        ({}, {"alias_generator": pydantic.AliasGenerator(serialization_alias=to_camel)}, "orderId"),
        ({}, {"alias_generator": to_camel}, "orderId"),
    ],
)
def test_a_field_is_written_under_its_serialization_alias_and_comes_back(options, config, written):
    line = pydantic.create_model("Line", __config__=config, order_id=(int, Field(0, **options)))
    order = pydantic.create_model("Order", lines=(dict[str, list[line | None]], Field(serialization_alias="Lines")))
    message = order(lines={"a": [line().model_copy(update={"order_id": 7})]})
    codec = Codec(order, {})

    payload = codec.encode(message)

    assert json.loads(payload) == {"Lines": {"a": [{written: 7}]}}
    assert codec.decode(payload).model_dump() == {"lines": {"a": [{"order_id": 7}]}}


def test_the_key_that_the_model_itself_reads_wins():
    class Order(BaseModel):
        number: int = Field(serialization_alias="out")

    assert Codec(Order, {}).decode(b'{"out": 1, "number": 2}').number == 2


def test_aliases_that_swap_two_fields_are_refused():
    class Swapped(BaseModel):
        a: int = Field(serialization_alias="b")
        b: int = Field(serialization_alias="a")

    with pytest.raises(UnserializableMessage, match=r"Swapped\.a would not come back"):
        Codec(Swapped, {}).encode(Swapped(a=1, b=2))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (pydantic.HttpUrl, "https://shop.example/a"),
        (IPv4Address, "192.0.2.1"),
        (Path, "a/b"),
        (deque[int], [1]),
        (pydantic.ByteSize, "1 KiB"),
    ],
)
def test_a_type_that_only_pydantic_knows_comes_back(annotation, value):
    model = pydantic.create_model("Model", value=(annotation, ...))
    assert round_trip(model, model(value=value)) == model(value=value)


@pytest.mark.parametrize("secret", [SecretStr("hunter2"), SecretBytes(b"hunter2")])
@pytest.mark.parametrize("make", [carrier, lambda kind: pydantic.create_model("Carrier", value=(kind, ...))])
def test_a_secret_is_refused_by_name(make, secret):
    cls = make(list[type(secret)])
    with pytest.raises(UnserializableMessage) as refusal:
        Codec(cls, {}).encode(cls(value=[secret]))
    assert f"Carrier.value[0] is a {type(secret).__name__}, and payloads are stored" in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_a_secret_that_the_project_reveals_on_purpose_is_sent():
    class Login(BaseModel):
        password: SecretStr

        @pydantic.field_serializer("password")
        def reveal(self, password):
            return password.get_secret_value()

    @dataclass
    class Plain:
        password: SecretStr

    secret = SecretStr("a")
    assert round_trip(Login, Login(password=secret)).password == secret
    codecs = {SecretStr: ValueCodec(SecretStr.get_secret_value, SecretStr)}
    assert round_trip(Plain, Plain(secret), codecs).password == secret
