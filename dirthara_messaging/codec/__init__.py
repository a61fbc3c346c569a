"""Typed JSON both ways. What would not come back the same is refused."""

from .codec import Codec
from .shapes import ValueCodec, field_names

__all__ = ["Codec", "ValueCodec", "field_names"]
