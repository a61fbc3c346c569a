"""Keys in a Django cache: a brief claim while the command runs, and its record after the outermost commit."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from django.core.cache import BaseCache, caches
from django.db import connections

from ...compat import TransactionWatch
from ...conf import values
from ...conf.problems import suggest
from ...exceptions import dotted
from .base import Claim, IdempotencyStore, Record

logger = logging.getLogger("dirthara_messaging")

# In these cache backends add() is one atomic command on a server that all processes share.
_ATOMIC_BACKENDS = ("redis", "valkey", "memcached")


@dataclass
class _Held:
    """A key that this thread took in a transaction that has not committed."""

    claim: Claim
    token: str
    watch: TransactionWatch = field(init=False)
    result: str | None = None
    expires: float = math.inf


class CacheStore(IdempotencyStore):
    def __init__(self, alias: str = "default", claim_seconds: float = 30) -> None:
        self.alias = alias
        try:
            self.claim_seconds = math.ceil(values.seconds(1)(claim_seconds))
        except values.Expected as expected:
            raise ValueError(f"claim_seconds must be {expected}") from None
        self._thread = threading.local()
        self.require_atomic_backend()

    @property
    def cache(self) -> BaseCache:
        return caches[self.alias]

    def require_atomic_backend(self) -> None:
        if self.alias not in caches:
            raise ValueError(f'the alias "{self.alias}" is not in CACHES. {suggest(self.alias, caches)}')
        backend = type(self.cache)
        if not any(word in base.__module__ for base in backend.__mro__ for word in _ATOMIC_BACKENDS):
            raise ValueError(
                f'the cache "{self.alias}" is a {dotted(backend)}, which cannot claim a key atomically across'
                ' processes. Use a Redis cache, or the store "database"'
            )

    def claim(self, claim: Claim) -> Record | None:
        held = self._held(claim.using)
        while held and (last := held[next(reversed(held))]).watch.rolled_back:
            self.release(last.claim)
        if ours := held.get(claim.digest):
            if time.monotonic() < ours.expires:
                return Record(ours.claim.fingerprint, ours.result)
            self.release(ours.claim)
        token, pause = secrets.token_hex(16), 0.002
        # The value is a claim's token, or else a record.
        while not self.cache.add(_cache_key(claim), token, self.claim_seconds):
            if isinstance(found := self.cache.get(_cache_key(claim)), list | tuple):
                return Record(*found)
            time.sleep(pause := min(pause * 2, 0.1))
        ours = held[claim.digest] = _Held(claim, token)
        ours.watch = TransactionWatch(connections[claim.using], partial(self._mark, ours))
        return None

    def complete(self, claim: Claim, result: str) -> None:
        ours = self._held(claim.using)[claim.digest]
        ours.result, ours.expires = result, time.monotonic() + claim.ttl

    def release(self, claim: Claim) -> None:
        held = self._held(claim.using)
        if (ours := held.get(claim.digest)) and ours.claim is claim:
            del held[claim.digest]
            with _logged("free a key, which stays claimed for a while"):
                if self.cache.get(_cache_key(claim)) == ours.token:
                    self.cache.delete(_cache_key(claim))

    def _mark(self, ours: _Held) -> None:
        claim = ours.claim
        if self._held(claim.using).get(claim.digest) is ours:
            del self._held(claim.using)[claim.digest]
            with _logged("mark a committed command, which a duplicate may now repeat"):
                self.cache.set(_cache_key(claim), [claim.fingerprint, ours.result], math.ceil(claim.ttl))

    def _held(self, using: str) -> dict[str, _Held]:
        """By digest, oldest first, so those that were rolled back are at the end."""
        held: dict[str, _Held] = vars(self._thread).setdefault(using, {})
        return held


def _cache_key(claim: Claim) -> str:
    return f"dirthara:idempotency:{claim.digest}"


@contextmanager
def _logged(task: str) -> Iterator[None]:
    """The command has committed or rolled back by now. An error from the cache must not hide that from the caller."""
    try:
        yield
    except Exception as error:
        logger.error("The idempotency cache raised %s and could not %s.", type(error).__name__, task)
