"""Databases that the benchmark creates for itself, and the same housekeeping for every contender."""

import os
import secrets
import tempfile
from contextlib import closing, contextmanager

import environ
from django.core.management.color import no_style
from django.db.utils import ConnectionHandler

VENDORS = {"postgresql": "PostgreSQL", "mariadb": "MariaDB", "sqlite": "SQLite"}
SERVERS = {
    "postgresql": ("POSTGRES_URL", "postgres://127.0.0.1:5432/postgres"),
    "mariadb": ("MARIADB_URL", "mysql://root@127.0.0.1:3306/mysql"),
}
_DJANGO_TABLES = ("django_migrations", "django_content_type", "django_session", "auth_")
_DESCRIPTIONS = {
    "postgresql": "SELECT name, current_setting(name) FROM pg_settings WHERE name IN"
    " ('server_version', 'fsync', 'synchronous_commit', 'shared_buffers', 'max_wal_size', 'autovacuum')",
    "mariadb": "SHOW VARIABLES WHERE variable_name IN"
    " ('version', 'innodb_flush_log_at_trx_commit', 'innodb_buffer_pool_size', 'log_bin')",
    "sqlite": "SELECT 'version', sqlite_version() UNION ALL SELECT 'journal_mode', * FROM pragma_journal_mode"
    " UNION ALL SELECT 'synchronous', * FROM pragma_synchronous",
}


class Database:
    """`settings` is an entry of DATABASES. The connection here is the benchmark's own, and is never timed."""

    def __init__(self, vendor, settings):
        self.vendor = vendor
        self.settings = settings
        self.connection = ConnectionHandler({"default": dict(settings)})["default"]

    def query(self, sql):
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def value(self, sql):
        return self.query(sql)[0][0]

    def describe(self):
        return ", ".join(f"{name} {value}" for name, value in self.query(_DESCRIPTIONS[self.vendor]))

    def _tables(self):
        return [name for name in self.connection.introspection.table_names() if not name.startswith(_DJANGO_TABLES)]

    def empty(self):
        for statement in self.connection.ops.sql_flush(no_style(), self._tables()):
            self.query(statement)

    def level(self):
        """Fresh statistics, and no writes left over from the set-up for the measurement to pay for."""
        tables = ", ".join(self._tables())
        statements = {
            "postgresql": [f"VACUUM ANALYZE {tables}", "CHECKPOINT"],
            "mariadb": [f"ANALYZE TABLE {tables}", f"FLUSH TABLES {tables} FOR EXPORT", "UNLOCK TABLES"],
            "sqlite": ["ANALYZE", "PRAGMA wal_checkpoint(TRUNCATE)"],
        }
        for statement in statements[self.vendor]:
            self.query(statement)

    def sessions(self):
        """How many connections others hold to this PostgreSQL database."""
        return self.value(
            "SELECT count(*) FROM pg_stat_activity"
            " WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )

    def close(self):
        self.connection.close()


@contextmanager
def temporary_database(vendor):
    create = _sqlite_file if vendor == "sqlite" else _server_database
    with create(vendor) as settings, closing(Database(vendor, settings)) as database:
        yield database


@contextmanager
def _sqlite_file(vendor):
    with tempfile.TemporaryDirectory(prefix="dirthara-benchmark-") as folder:
        yield {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": os.path.join(folder, "outbox.sqlite3"),
            "OPTIONS": {"init_command": "PRAGMA journal_mode=WAL"},
        }


@contextmanager
def _server_database(vendor):
    variable, default = SERVERS[vendor]
    settings = environ.Env.db_url_config(os.environ.get(variable) or default)
    name = f"dirthara_benchmark_{secrets.token_hex(4)}"
    with closing(Database(vendor, settings)) as server:
        server.query(f"CREATE DATABASE {name}")
        try:
            yield settings | {"NAME": name}
        finally:
            server.query(f"DROP DATABASE {name}{' WITH (FORCE)' if vendor == 'postgresql' else ''}")
