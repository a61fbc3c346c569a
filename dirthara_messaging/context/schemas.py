"""django-tenants: a tenant is a PostgreSQL schema. Nothing here imports that package, which is optional."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import QuerySet
from django.db.models.expressions import RawSQL

from .. import compat
from ..compat import Connection
from ..conf import Problems, from_settings
from ..conf.problems import Mistake
from ..envelope import Envelope
from ..exceptions import DispatchError, InvalidOption, PermanentFailure
from ..registry.event_loop import prepare_task
from ..schema import APP_LABEL

_Rows = TypeVar("_Rows", bound="QuerySet[Any]")


class Schemas:
    def __init__(self, aliases: list[str]) -> None:
        # The databases on django-tenants' backend, and the one among them that has the table of tenants.
        self.aliases = aliases
        self.main_alias: str = getattr(settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)
        self.public: str = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
        self.model: Any = apps.get_model(getattr(settings, "TENANT_MODEL", ""))

    def current(self, connection: Connection) -> str | None:
        """The schema of this connection, or else of the one that a request switches. None is the public schema."""
        for each in (connection, connections[self.main_alias]):
            if (name := compat.schema_of(each)) not in (None, self.public):
                return name
        return None

    @contextmanager
    def in_public(self, *others: Connection) -> Iterator[list[Connection]]:
        """Switch this thread's connections, and these others. Afterwards each has the tenant that it had before."""
        switched = [connections[alias] for alias in self.aliases]
        switched += [each for each in others if each not in switched and compat.schema_of(each)]
        with ExitStack() as stack:
            for each in switched:
                stack.enter_context(compat.in_public_schema(each))
            yield switched

    @contextmanager
    def in_schema(self, name: str | None, connection: Connection) -> Iterator[None]:
        with self.in_public(connection) as switched:
            if name is None:
                yield
                return
            tenant = self._find_tenant(name)
            for each in switched:
                compat.set_tenant(each, tenant)
            token = prepare_task.set(partial(self._set_in_task, tenant))
            try:
                yield
            finally:
                prepare_task.reset(token)

    def _set_in_task(self, tenant: object) -> None:
        """A task's own connections never query, but `connection.tenant` and a tenant's cache keys read them."""
        for alias in self.aliases:
            compat.set_tenant(connections[alias], tenant)

    def _find_tenant(self, name: str) -> object:
        """PostgreSQL passes over a missing schema in the search path, so the handler would run in the public one."""
        exists = RawSQL("EXISTS (SELECT 1 FROM pg_namespace WHERE nspname = %s)", [name])
        tenants = self.model.objects.using(self.main_alias).filter(schema_name=name)
        if (tenant := tenants.annotate(dirthara_has_schema=exists).first()) is None:
            raise PermanentFailure(
                f"No tenant has the schema {name!r}, so the handler did not run. If it was deleted, discard its rows."
            )
        if not tenant.dirthara_has_schema:
            raise DispatchError(f"The tenant {name!r} has no schema, so the handler did not run. Create the schema.")
        return tenant

    def keep_schema(self, envelope: Envelope) -> None:
        """Until the handler's transaction ends, DROP SCHEMA waits. Every tenant's schema has this table."""
        connection = connections[self.main_alias]
        if envelope.tenant and compat.in_atomic_block(connection):
            quoted = envelope.tenant.replace('"', '""')
            with connection.cursor() as cursor:
                cursor.execute(f'LOCK TABLE "{quoted}".django_migrations IN ACCESS SHARE MODE')

    def check(self, problems: Problems) -> None:
        if getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
            kinds = getattr(settings, "TENANT_TYPES", {})
            lists = {f'TENANT_TYPES["{kind}"]["APPS"]': kinds[kind]["APPS"] for kind in kinds if kind != self.public}
            shared = f'TENANT_TYPES["{self.public}"]["APPS"]'
        else:
            lists, shared = {"TENANT_APPS": getattr(settings, "TENANT_APPS", ())}, "SHARED_APPS"
        for setting, names in lists.items():
            if any(name.partition(".")[0] == APP_LABEL for name in names):
                problems.add(
                    Mistake.TABLES_IN_TENANT_SCHEMAS,
                    (),
                    f'needs one outbox for all tenants, but "{APP_LABEL}" is in {setting}. No dispatcher reads a'
                    f" tenant's own tables. List the app in {shared} only.",
                )


@from_settings
def get_schemas() -> Schemas | None:
    """None unless a database is on django-tenants' backend."""
    # Asking each alias loads its driver, which other projects should not pay for.
    if not hasattr(settings, "TENANT_MODEL"):
        return None
    aliases = [alias for alias in connections if compat.schema_of(connections[alias])]
    return Schemas(aliases) if aliases else None


def active_schema() -> str | None:
    """The tenant to which the admin and the commands are confined. None is the public schema, or no django-tenants."""
    schemas = get_schemas()
    return schemas.current(connections[schemas.main_alias]) if schemas else None


def confined(rows: _Rows) -> _Rows:
    """Only the active tenant's. The table is shared, so the search path hides no row."""
    return rows.filter(tenant=schema) if (schema := active_schema()) else rows


def refuse_other_tenants(tenants: Iterable[str]) -> None:
    if (schema := active_schema()) and (others := [name for name in tenants if name != schema]):
        raise InvalidOption(
            f"The schema {schema!r} is active, so only its own rows can be chosen."
            f" For the tenant {others[0]!r}, use the public schema."
        )
