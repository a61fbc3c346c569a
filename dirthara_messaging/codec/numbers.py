"""Parse JSON of no known type, and write it again, without changing a number's digits."""

import math
from typing import Any, Self

import msgspec


class WrittenFloat(float):
    """A float that remembers its JSON text, such as 1.10 or 999999999999.99999. str() gives that text."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


def _read_float(text: str) -> float:
    """A plain float, if that prints as the same text."""
    number = float(text)
    if math.isinf(number):
        raise msgspec.ValidationError("Number out of range")
    return number if repr(number) == text else WrittenFloat(text)


def _as_written(value: object) -> msgspec.Raw:
    if isinstance(value, WrittenFloat):
        return msgspec.Raw(value.text)
    raise TypeError(f"A {type(value).__name__} cannot be written as JSON.")


parse_json = msgspec.json.Decoder(float_hook=_read_float).decode
write_json = msgspec.json.Encoder(enc_hook=_as_written).encode


class Floats:
    """The floats of one payload.

    msgspec uses the same float hook for a field annotated Any and for the data of a class that it does not know.
    The field must get plain floats, but the class needs the exact digits. So the hook returns plain floats, and
    this object remembers their digits.
    """

    def __init__(self) -> None:
        # By id(). The list keeps each float alive, so that no other object gets its id.
        self._written: dict[int, WrittenFloat] = {}
        self._seen: list[float] = []

    def __bool__(self) -> bool:
        return bool(self._seen)

    def read(self, text: str) -> float:
        number = _read_float(text)
        self._seen.append(plain := float(number))
        if isinstance(number, WrittenFloat):
            self._written[id(plain)] = number
        return plain

    def as_written(self, data: Any) -> Any:
        """The parsed JSON, with each float's digits put back."""
        if not self._written:
            return data
        if type(data) is dict:
            return {key: self.as_written(item) for key, item in data.items()}
        if type(data) is list:
            return [self.as_written(item) for item in data]
        return self._written.get(id(data), data)
