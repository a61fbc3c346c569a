"""Whose work this is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..compat import Connection
from ..conf import Problems, from_settings, get_settings
from ..registry.imports import resolve_function

_handlers_tenant: ContextVar[str | None] = ContextVar("dirthara_messaging_tenant", default=None)


@from_settings
def _tenant_function() -> Callable[[], str | None] | None:
    problems = Problems()
    function: Callable[[], str | None] | None = resolve_function(get_settings().tenant, ("TENANT",), problems)
    problems.raise_any()
    return function


def current_tenant(connection: Connection) -> str | None:
    """The tenant of a row or an idempotency key that is written on this connection now."""
    function = _tenant_function()
    return (function and function()) or _handlers_tenant.get()


@contextmanager
def in_tenant(tenant: str | None, connection: Connection) -> Iterator[None]:
    """Around a handler, outside its transaction."""
    token = _handlers_tenant.set(tenant)
    try:
        yield
    finally:
        _handlers_tenant.reset(token)
