from uuid import uuid4

from django.core.cache import BaseCache
from django.core.cache.backends.locmem import LocMemCache

from .cache import CacheStore

MAX_KEYS = 1_000_000


class MemoryStore(CacheStore):
    """For tests: keeps keys in this process only. A TestCase's rollback removes its keys."""

    def __init__(self, claim_seconds: float = 30) -> None:
        super().__init__(claim_seconds=claim_seconds)
        # Caches of one name share their data, and a store that is built anew must not inherit claims.
        self._cache = LocMemCache(f"{__name__}.{uuid4()}", {"OPTIONS": {"MAX_ENTRIES": MAX_KEYS}})

    @property
    def cache(self) -> BaseCache:
        return self._cache

    def require_atomic_backend(self) -> None:
        """Nothing to check: the local-memory cache is atomic within its one process."""

    def clear(self) -> None:
        """Forget the committed keys, as between two TransactionTestCases."""
        self._cache.clear()
