"""Parse JSON of no known type, and write it again, without changing a number's digits."""

import math
from typing import Self

import msgspec

_encode = msgspec.json.Encoder().encode


class WrittenFloat(float):
    """A float that remembers its JSON text, such as 1.10 or 999999999999.99999. str() gives that text."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


def read_float(text: str) -> float:
    """A plain float, if that would be written as the same text."""
    number = float(text)
    if math.isinf(number):
        raise msgspec.ValidationError("Number out of range")
    return number if _encode(number) == text.encode() else WrittenFloat(text)


def _as_written(value: object) -> msgspec.Raw:
    if isinstance(value, WrittenFloat):
        return msgspec.Raw(value.text)
    raise TypeError(f"A {type(value).__name__} cannot be written as JSON.")


parse_json = msgspec.json.Decoder(float_hook=read_float).decode
write_json = msgspec.json.Encoder(enc_hook=_as_written).encode
