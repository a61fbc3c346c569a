"""The DIRTHARA_MESSAGING setting, parsed once into typed objects. Nothing here imports what it names."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from django.conf import settings as django_settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from .parse import parse_settings
from .problems import SETTING, Problem, Problems
from .settings import DestinationSettings, Idempotency, Policy, Readiness, Route, Settings, Source

__all__ = [
    "SETTING",
    "DestinationSettings",
    "Idempotency",
    "Policy",
    "Problem",
    "Problems",
    "Readiness",
    "Route",
    "Settings",
    "Source",
    "from_settings",
    "get_settings",
    "read_settings",
    "reset",
]

_F = TypeVar("_F", bound=Callable[..., Any])
_caches: list[dict[tuple[object, ...], object]] = []


def from_settings(function: _F) -> _F:
    """Cache what the function builds until a setting or a handler changes."""
    built: dict[tuple[object, ...], object] = {}
    _caches.append(built)

    @wraps(function)
    def cached(*arguments: object) -> object:
        try:
            return built[arguments]
        except KeyError:
            pass
        # Threads that build at once all get the first result, which functools.cache does not promise.
        return built.setdefault(arguments, function(*arguments))

    return cast(_F, cached)


def reset() -> None:
    for built in _caches:
        built.clear()


@receiver(setting_changed)
def _reset_on_change(*, setting: str, **kwargs: object) -> None:
    if setting in {SETTING, "DEBUG", "DATABASE_ROUTERS", "INSTALLED_APPS", "CACHES"}:
        reset()


def read_settings(problems: Problems) -> Settings:
    """Read the settings. A wrong value is added to `problems`, and its default is used."""
    return parse_settings(getattr(django_settings, SETTING, {}), problems)


@from_settings
def get_settings() -> Settings:
    problems = Problems()
    settings = read_settings(problems)
    problems.raise_any()
    return settings
