"""Whose work this is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from ..codec.keys import key_text
from ..compat import Connection
from ..conf import Problems, from_settings, get_settings
from ..conf.problems import Mistake
from ..conf.settings import Reference
from ..exceptions import InvalidOption
from ..registry.imports import resolve_function
from ..schema import MAX_TENANT_LENGTH
from .schemas import Schemas, get_schemas
from .shapes import fault_in_function

_handlers_tenant: ContextVar[str | None] = ContextVar("dirthara_messaging_tenant", default=None)
_NOTHING_TO_DO = nullcontext()

TenantFunction = Callable[..., object]


def tenant_function(
    reference: Reference, place: tuple[str, ...], problems: Problems, *parameters: str
) -> TenantFunction | None:
    """The function that a TENANT setting names. None if it names none, or with the reason added to `problems`."""
    function: TenantFunction | None = resolve_function(reference, place, problems)
    if isinstance(function, type):
        problems.add(Mistake.BAD_PATH, place, 'names a class. Name a function here, and middleware in "MIDDLEWARE".')
        return None
    if function is not None and (fault := fault_in_function(function, parameters)):
        problems.add(Mistake.BAD_PATH, place, f"names a function that {fault}")
        return None
    return function


@from_settings
def _tenant_sources() -> tuple[TenantFunction | None, Schemas | None]:
    problems = Problems()
    function = tenant_function(get_settings().tenant, ("TENANT",), problems)
    problems.raise_any()
    return function, get_schemas()


def tenant_text(value: object) -> str | None:
    """What a TENANT function returned, as rows store it. None and "" are no tenant, and nor is the public schema."""
    label = "The tenant that TENANT returned"
    if isinstance(value, bool):
        raise InvalidOption(f"{label} is {value}. Return the tenant's id, or None for no tenant.")
    # One character over the limit is enough to refuse it, and keeps a key's higher limit out of the error.
    text = key_text(value[: MAX_TENANT_LENGTH + 1] if type(value) is str else value, label)
    if text and len(text) > MAX_TENANT_LENGTH:
        raise InvalidOption(f"{label} is over the limit of {MAX_TENANT_LENGTH} characters. Use an id or a hash.")
    schemas = get_schemas()
    return None if schemas and text == schemas.public else text


def has_tenants() -> bool:
    """Whether the project's own code can switch the tenant."""
    return any(_tenant_sources())


def current_tenant(connection: Connection) -> str | None:
    """The tenant of a row or an idempotency key that is written on this connection now."""
    function, schemas = _tenant_sources()
    named = None if function is None else tenant_text(function())
    if schemas is None:
        return named or _handlers_tenant.get()
    schema = schemas.current(connection)
    if named and schema and named != schema:
        raise InvalidOption(
            f"TENANT returned {named!r} in the schema {schema!r}. Under django-tenants the tenant is the schema."
            ' Remove DIRTHARA_MESSAGING["TENANT"].'
        )
    return named or schema


def in_tenant(tenant: str | None, connection: Connection) -> AbstractContextManager[None]:
    """Around a handler, outside its transaction. Under django-tenants it raises if the tenant is gone."""
    if schemas := get_schemas():
        return schemas.in_schema(tenant, connection)
    return _NOTHING_TO_DO if tenant == _handlers_tenant.get() else _as_handlers_tenant(tenant)


@contextmanager
def _as_handlers_tenant(tenant: str | None) -> Iterator[None]:
    token = _handlers_tenant.set(tenant)
    try:
        yield
    finally:
        _handlers_tenant.reset(token)
