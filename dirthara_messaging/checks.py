"""System checks. The modules that read the settings find the mistakes; this one gathers them."""

import difflib
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from django.conf import settings as django_settings
from django.core.checks import CheckMessage, Error, Tags, register
from django.db import connections, router

from .conf import SETTING, Problems, Settings, read_settings
from .conf.problems import Mistake, suggest
from .context.middleware import build_middleware
from .context.schemas import get_schemas
from .context.tenants import tenant_function
from .destinations import destination_for
from .exceptions import dotted
from .inbox.parsing import check_sources
from .publishing import publisher_for
from .registry import Catalog, build_catalog
from .schema import APP_LABEL, LOCAL
from .store import Store
from .store.databases import aliases_in
from .store.dialects import DIALECTS
from .store.table_checks import table_faults


@register(APP_LABEL)
def check_settings(**kwargs: Any) -> list[CheckMessage]:
    problems = Problems()
    settings = read_settings(problems)
    catalog = build_catalog(settings, problems)
    _check_setting_name(problems)
    _check_destinations(catalog, problems)
    _check_handlers(catalog, problems)
    check_sources(catalog, problems)
    build_middleware(settings, problems)
    tenant_function(settings.tenant, ("TENANT",), problems)
    if schemas := get_schemas():
        schemas.check(problems)
    # migrate_schemas runs the checks in each tenant's schema, where the router rightly refuses our tables.
    with schemas.in_public() if schemas else nullcontext():
        _check_databases(settings, problems)
    return problems.as_errors()


@register(Tags.database)
def check_tables(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    return [
        Error(fault, id=f"{APP_LABEL}.{Mistake.BAD_TABLE}")
        for alias in aliases_in(read_settings(Problems()))
        if alias in (databases or ()) and connections[alias].vendor in DIALECTS
        for fault in table_faults(Store.using(alias))
    ]


def _check_setting_name(problems: Problems) -> None:
    for name in difflib.get_close_matches(SETTING, dir(django_settings), cutoff=0.8):
        if name != SETTING and not name.startswith(f"{SETTING}_") and not hasattr(django_settings, SETTING):
            problems.add(Mistake.UNKNOWN_KEY, (), f"is not set, but {name} is. Rename that setting.")


def _check_destinations(catalog: Catalog, problems: Problems) -> None:
    for destination in catalog.settings.destinations.values():
        if destination.publisher:
            publisher_for(destination, problems)
        destination_for(catalog, destination).check(problems)


def _check_handlers(catalog: Catalog, problems: Problems) -> None:
    routed = [("ROUTES", cls, destination.name) for cls, destination in catalog.routes.items()]
    routed += [("EVENTS", cls, name) for cls, names in catalog.events.items() for name in names]
    for setting, cls, name in routed:
        if name in catalog.local_names and cls not in catalog.handlers[LOCAL]:
            problems.add(
                Mistake.NO_HANDLER,
                (setting, dotted(cls)),
                f'goes to "{name}", but nothing handles it. Write a @message_handler for it in the'
                " module `messaging` of an installed app.",
            )


def _check_databases(settings: Settings, problems: Problems) -> None:
    from .models import OutboxMessage

    for alias in aliases_in(settings):
        if alias not in connections:
            complaint = f"is not in Django's DATABASES. {suggest(alias, connections)}"
        elif connections[alias].vendor not in (*DIALECTS, "unknown"):
            complaint = "cannot hold an outbox. Use PostgreSQL, MariaDB, MySQL or SQLite."
        elif not router.allow_migrate_model(alias, OutboxMessage):
            complaint = f'gets no outbox table. Let your router\'s allow_migrate() accept "{APP_LABEL}" there.'
        else:
            continue
        problems.add(Mistake.BAD_DATABASE, ("DATABASES",), f'has "{alias}", which {complaint}')
