"""Package attributes that load on first use, so that importing the core does not import Django."""

from collections.abc import Callable
from importlib import import_module


def lazy_exports(namespace: dict[str, object], **homes: str) -> Callable[[str], object]:
    """A module's __getattr__, given each name's module relative to it."""
    package = str(namespace["__name__"])

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(homes[name], package), name)
        return namespace[name]

    return load
