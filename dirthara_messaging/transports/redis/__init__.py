"""Redis Streams, out and in."""

from .reader import RedisReader
from .transport import RedisTransport

__all__ = ["RedisReader", "RedisTransport"]
