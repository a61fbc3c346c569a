"""Build the store that the settings name."""

from ...conf import Idempotency, Problems, from_settings, get_settings
from ...conf.problems import Mistake, suggest
from ...conf.settings import secrets_in
from ...exceptions import dotted
from ...registry import resolve
from ...text import redact
from .base import IdempotencyStore
from .cache import CacheStore
from .database import DatabaseStore
from .memory import MemoryStore

STORES = {"database": DatabaseStore, "cache": CacheStore, "memory": MemoryStore}
PLACE = ("IDEMPOTENCY", "STORE")


def try_store(settings: Idempotency, problems: Problems) -> IdempotencyStore | None:
    reference = STORES.get(settings.store, settings.store)
    if isinstance(reference, str) and "." not in reference:
        complaint = f"is neither built in nor a dotted path. {suggest(reference, STORES)}"
    elif (cls := resolve(reference, PLACE, problems)) is None:
        return None
    elif not (isinstance(cls, type) and issubclass(cls, IdempotencyStore)):
        complaint = "must name a subclass of dirthara_messaging.cqrs.stores.IdempotencyStore."
    else:
        try:
            return cls(**settings.options)
        except Exception as error:
            reason = redact(str(error), secrets_in(settings.options)).rstrip(".")
            complaint = f'cannot build {dotted(cls)} from its "OPTIONS": {reason}.'
    problems.add(Mistake.BAD_IDEMPOTENCY_STORE, PLACE, complaint)
    return None


@from_settings
def get_store() -> IdempotencyStore:
    problems = Problems()
    store = try_store(get_settings().idempotency, problems)
    problems.raise_any()
    assert store is not None
    return store
