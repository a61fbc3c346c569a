"""Run a command once for each key. keys.py finds the key, once.py claims it, and results.py keeps the result."""

from .keys import IdempotencyKey
from .once import Once, keyed_commands

__all__ = ["IdempotencyKey", "Once", "keyed_commands"]
