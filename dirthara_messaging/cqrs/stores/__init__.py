"""Where idempotency keys are kept."""

from .base import Claim, IdempotencyStore, Record
from .loading import get_store

__all__ = ["Claim", "IdempotencyStore", "Record", "get_store"]
