"""Run a command once for each key. keys finds the key, once claims it in a store, results keeps the result."""

from .keys import IdempotencyKey
from .once import Once, keyed_commands

__all__ = ["IdempotencyKey", "Once", "keyed_commands"]
