"""Build the store that the settings name."""

from ...conf import Idempotency, Problems, from_settings, get_settings
from ...conf.problems import Mistake
from ...registry.plugins import PluginKind
from .base import IdempotencyStore

_BUILTINS = {
    "database": f"{__package__}.database.DatabaseStore",
    "cache": f"{__package__}.cache.CacheStore",
    "memory": f"{__package__}.memory.MemoryStore",
}
_STORES = PluginKind(IdempotencyStore, "STORE", _BUILTINS, Mistake.BAD_IDEMPOTENCY_STORE, Mistake.BAD_IDEMPOTENCY_STORE)


def try_store(settings: Idempotency, problems: Problems) -> IdempotencyStore | None:
    store: IdempotencyStore | None = _STORES.build(settings.store, settings.options, ("IDEMPOTENCY",), problems)
    return store


@from_settings
def get_store() -> IdempotencyStore:
    problems = Problems()
    store = try_store(get_settings().idempotency, problems)
    problems.raise_any()
    assert store is not None
    return store
