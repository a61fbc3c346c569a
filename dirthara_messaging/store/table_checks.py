"""Find tables that were made or changed so that the guarantees cannot hold. Each finding names its remedy."""

from collections.abc import Iterator

from .. import compat
from ..context.schemas import get_schemas
from ..exceptions import ConfigurationError
from ..schema import ACTION_TABLE, DESTINATION_TABLE, IDEMPOTENCY_TABLE, MESSAGE_TABLE
from .store import Store

_TABLES = (MESSAGE_TABLE, DESTINATION_TABLE, IDEMPOTENCY_TABLE, ACTION_TABLE)


def require_sound_tables(store: Store) -> None:
    """For a process that delivers or receives. Django runs database checks only on request."""
    store.require_migrated()
    if faults := table_faults(store):
        raise ConfigurationError("\n".join(faults))


def table_faults(store: Store) -> list[str]:
    """Tables that do not exist yet have none."""
    find = {"postgresql": _postgresql_faults, "mysql": _mysql_faults}.get(store.connection.vendor)
    return [f'In the database "{store.connection.alias}", {fault}' for fault in find(store)] if find else []


def _postgresql_faults(store: Store) -> Iterator[str]:
    yield from _sequence_faults(store)
    yield from _tenant_schema_faults(store)


def _tenant_schema_faults(store: Store) -> Iterator[str]:
    """Such tables stay when the app leaves TENANT_APPS, and hide the shared ones from that tenant's publishers."""
    if (schemas := get_schemas()) is None or not compat.schema_of(store.connection):
        return
    # Before the first migration there is no table of tenants.
    if not (tenants := store.column("SELECT to_regclass(quote_ident(%s))::text", [schemas.model._meta.db_table])[0]):
        return
    for schema, tables in store.rows(
        "SELECT schemaname, string_agg(quote_ident(schemaname) || '.' || tablename, ', ' ORDER BY tablename)"
        f" FROM pg_tables WHERE tablename IN {_TABLES} AND schemaname <> %s"
        f" AND schemaname IN (SELECT schema_name FROM {tenants}) GROUP BY schemaname ORDER BY schemaname",
        [schemas.public],
    ):
        yield (
            f"the tenant {schema!r} has outbox tables of its own, which no dispatcher reads."
            f" Save any rows that you need, then run: DROP TABLE {tables};"
        )


def _sequence_faults(store: Store) -> Iterator[str]:
    """The order of a key is the order of its ids, so a later message must always get a higher one."""
    for name, cache, step, cycles, is_readable in store.rows(
        "SELECT seqrelid::regclass::text, seqcache, seqincrement, seqcycle, has_sequence_privilege(seqrelid, 'SELECT')"
        " FROM pg_sequence WHERE seqrelid = pg_get_serial_sequence(to_regclass(%s)::text, 'id')::regclass"
        # A restore or a partitioning tool can leave a sequence that only the column's default names.
        " OR seqrelid IN (SELECT refobjid FROM pg_depend JOIN pg_attrdef ON objid = pg_attrdef.oid"
        " JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)"
        " WHERE classid = 'pg_attrdef'::regclass AND adrelid = to_regclass(%s) AND attname = 'id')",
        [MESSAGE_TABLE, MESSAGE_TABLE],
    ):
        # What is wrong -> the SQL that fixes it.
        found = {}
        if cache > 1:
            found[f"has CACHE {cache}"] = f"ALTER SEQUENCE {name} CACHE 1;"
        if cycles:
            found["has CYCLE"] = f"ALTER SEQUENCE {name} NO CYCLE NO MAXVALUE;"
        catch_up = f"SELECT setval('{name}', MAX(id)) FROM {MESSAGE_TABLE};"
        if step < 0:
            found["counts down"] = f"ALTER SEQUENCE {name} INCREMENT 1 NO MAXVALUE; {catch_up}"
        elif is_readable and _is_behind(store, name):
            found["is behind the table's ids"] = catch_up
        for fault, remedy in found.items():
            yield f"the sequence {name} {fault}, so the messages of a key could arrive out of order. Run: {remedy}"


def _is_behind(store: Store, sequence: str) -> bool:
    """As after logical replication, which copies rows but no sequences."""
    # The statement's snapshot is older than its look at the sequence, so a publisher cannot make this true.
    return store.column(
        f"SELECT (SELECT MAX(id) FROM {MESSAGE_TABLE}) > last_value - (NOT is_called)::int FROM {sequence}"
    ) == [True]


def _mysql_faults(store: Store) -> Iterator[str]:
    ours = f"table_schema = DATABASE() AND table_name IN {_TABLES}"
    for table, charset in store.rows(
        f"SELECT DISTINCT table_name, character_set_name FROM information_schema.columns WHERE {ours}"
        " AND column_name IN ('payload', 'headers', 'key', 'last_error', 'result') AND character_set_name <> 'utf8mb4'"
    ):
        yield (
            f"the table {table} has text columns in {charset}, which cannot hold every message."
            f" Run: ALTER TABLE {table} CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;"
        )
    for table, engine in store.rows(
        f"SELECT table_name, engine FROM information_schema.tables WHERE {ours} AND engine <> 'InnoDB'"
    ):
        yield (
            f"the table {table} has the engine {engine}. The outbox needs InnoDB's rollback and row locks."
            f" Run: ALTER TABLE {table} ENGINE = InnoDB;"
        )
