"""Encode typed values as JSON and decode them. A value that would change on the way is refused."""

from .codec import Codec
from .shapes import ValueCodec, field_names

__all__ = ["Codec", "ValueCodec", "field_names"]
