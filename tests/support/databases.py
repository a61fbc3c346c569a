"""Point the test, and the processes that it starts, at the database with other settings."""

from contextlib import contextmanager

import environ
from django.core.management import call_command
from django.db import connection, connections

from .servers import SERVERS, kind_of


def databases_with(OPTIONS=None, **changes):
    """The setting DATABASES with "default" changed, for `spawn`."""
    databases = {alias: connections[alias].settings_dict for alias in connections}
    default = databases["default"]
    return databases | {"default": default | changes | {"OPTIONS": default["OPTIONS"] | (OPTIONS or {})}}


@contextmanager
def default_database(**changes):
    before = connections["default"]
    connections["default"] = changed = type(before)(databases_with(**changes)["default"], "default")
    try:
        yield
    finally:
        changed.close()
        if changed.vendor == "postgresql":
            changed.close_pool()
        connections["default"] = before


@contextmanager
def private_database(**server_settings):
    """A migrated database on a new server of the suite's kind."""
    with SERVERS[kind_of(connection)](**server_settings) as server:
        address = environ.Env.db_url_config(server.url)
        with default_database(**{key: address[key] for key in ("HOST", "PORT", "USER", "PASSWORD", "NAME")}):
            call_command("migrate", run_syncdb=True, verbosity=0)
            yield server


def isolation(level):
    """The OPTIONS that make this the level of the project's transactions."""
    if connection.vendor == "mysql":
        return {"isolation_level": level}
    return {"options": "-c default_transaction_isolation=" + level.replace(" ", r"\ ")}


def read_only():
    """The OPTIONS with which the database refuses every write, as a replica does."""
    return {
        "sqlite": {"init_command": "PRAGMA query_only = ON"},
        "postgresql": {"options": "-c default_transaction_read_only=on"},
        "mysql": {"init_command": "SET SESSION TRANSACTION READ ONLY"},
    }[connection.vendor]
