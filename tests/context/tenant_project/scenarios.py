"""Tests that need this project's settings, so they run in a pytest process of their own."""

import json
from contextlib import closing

import pytest
from django.core import checks
from django.db import OperationalError, connection, connections, transaction
from django_tenants.utils import schema_context, tenant_context

from dirthara_messaging import compat, message_handler, outbox
from dirthara_messaging.cqrs import command_bus
from dirthara_messaging.exceptions import DispatchError, InvalidOption, PermanentFailure
from dirthara_messaging.inbox.parsing import Parser
from dirthara_messaging.inbox.storing import store_arrivals
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.schema import MESSAGE_TABLE
from dirthara_messaging.store import Store
from dirthara_messaging.store.pool import PooledConnection
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.transports import Received, from_cloudevent
from tests.transports.helpers import event

from .customers.models import Customer
from .notes.messaging import Greet, Write, WriteAsync, WriteLoosely, WriteMany, note
from .notes.models import Note

SETTINGS = "--settings=tests.context.tenant_project.settings"
NAMES = {"acme": "Acme Ltd", "beta": "Beta Inc"}
rows = OutboxMessage.objects
committed = pytest.mark.django_db(transaction=True, databases="__all__")
pytestmark = pytest.mark.django_db(databases="__all__")


@pytest.fixture(scope="session")
def schemas(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock():
        for schema in NAMES:
            Customer(schema_name=schema).save(verbosity=0)
        Customer.objects.all().delete()


@pytest.fixture(autouse=True)
def customers(schemas, _django_db_helper):
    """The schemas are made once, since migrating is slow."""
    Customer.objects.bulk_create(Customer(schema_name=schema, name=name) for schema, name in NAMES.items())
    sql("DELETE FROM acme.notes_note; DELETE FROM beta.notes_note")
    yield
    connection.set_schema_to_public()


def sql(statement):
    Store.using("default").run(statement)


def publish_in(schema, *messages):
    with schema_context(schema), transaction.atomic():
        outbox.publish_many(messages)


def notes():
    found = {}
    for schema in ("public", *NAMES):
        with schema_context(schema):
            if texts := sorted(Note.objects.values_list("text", flat=True)):
                found[schema] = texts
    return found


def findings(**options):
    return [(each.id.rpartition(".")[2], each.msg) for each in checks.run_checks(**options)]


@committed
@pytest.mark.parametrize("limit_set_calls", [False, True])
def test_a_dispatcher_runs_each_handler_in_its_rows_schema(spawn, settings, limit_set_calls):
    settings.TENANT_LIMIT_SET_CALLS = limit_set_calls
    steps = ["fail", "hook", "replica", "name", "publish", "publish for all", "recover", "wander"]
    for step in steps:
        # One worker's connection goes from each tenant to each other one, also after a rollback.
        publish_in("acme", Write(step, then=step))
        publish_in("public", Write("shared"))
        publish_in("beta", Write("own"))
    publish_in("acme", WriteAsync(), WriteLoosely(), WriteMany(), WriteMany())
    publish_in("beta", WriteMany())
    # Enough for COPY.
    publish_in("beta", *[Write("own")] * 20)

    dispatcher = spawn("outbox_dispatch", "--once", SETTINGS, TENANT_LIMIT_SET_CALLS=limit_set_calls)

    assert dispatcher.wait(120) == 0
    effects = ["in the hook", "on the replica", "Acme Ltd", "second hop", "recovered", "async for Acme Ltd"]
    assert notes() == {
        "acme": sorted([*steps[1:], *effects, "with no transaction", "listed", "listed", "sorry"]),
        "beta": ["listed", *["own"] * 28],
        "public": ["for all", *["shared"] * 8],
    }
    assert [json.loads(row.payload)["text"] for row in rows.filter(delivered_at=None)] == ["fail"]
    assert set(rows.values_list("tenant", flat=True)) == {"acme", "beta", None}


@committed
def test_migrate_schemas_passes_the_checks_and_makes_one_outbox(spawn):
    assert spawn("migrate_schemas", SETTINGS).wait(120) == 0
    query = "SELECT schemaname FROM pg_tables WHERE tablename = %s"
    assert Store.using("default").column(query, [MESSAGE_TABLE]) == ["public"]


def test_the_checks_pass_in_a_tenants_schema_and_leave_it_active():
    with schema_context("acme"):
        assert findings(databases=["default"]) == []
        assert connection.schema_name == "acme"


def test_an_idempotency_key_is_separate_in_each_schema():
    for schema in ("acme", "beta", "public") * 2:
        with schema_context(schema):
            assert command_bus.dispatch(Greet("1")) == f"Hello, {schema}"
    assert notes() == {"acme": ["greeted"], "beta": ["greeted"], "public": ["greeted"]}


def test_drain_outbox_lends_no_handler_the_tests_tenant_and_gives_it_back():
    publish_in("public", Write("shared"))
    publish_in("acme", Write("own", then="hook"), Write("fails", then="fail"))
    beta = Customer.objects.get(schema_name="beta")
    with tenant_context(beta):
        with pytest.raises(RuntimeError, match="scripted"):
            drain_outbox()
        assert connection.tenant is beta
        assert connections["replica"].schema_name == "public"
        note("the test's")
    assert notes() == {"acme": ["in the hook", "own", "sorry"], "beta": ["the test's"], "public": ["shared"]}


def test_a_deleted_tenants_row_fails_for_good_although_its_schema_is_left(configure):
    configure(RETRY_SCHEDULE=[1])
    publish_in("acme", Write("late"))
    publish_in("beta", Write("own"))
    Customer.objects.get(schema_name="acme").delete()
    with pytest.raises(PermanentFailure, match="No tenant has the schema 'acme'"):
        drain_outbox()
    assert notes() == {"beta": ["own"]}
    assert [row.tenant for row in rows.failed()] == ["acme", "acme"], "the row and its on_failed"


def test_a_row_waits_for_its_tenants_schema(configure):
    configure(RETRY_SCHEDULE=[1])
    publish_in("acme", Write("early"))
    sql("ALTER SCHEMA acme RENAME TO away")
    with pytest.raises(DispatchError, match="'acme' has no schema"):
        drain_outbox()
    sql("ALTER SCHEMA away RENAME TO acme")
    drain_outbox(advance=1)
    assert notes() == {"acme": ["early"]}


@committed
def test_a_schema_cannot_be_dropped_under_a_handler(configure):
    class Drop:
        pass

    @message_handler
    def drop_elsewhere(message: Drop) -> None:
        with closing(compat.copy_connection(connections["default"])) as other:
            with pytest.raises(OperationalError, match="lock timeout"):
                Store(other).run("BEGIN; SET lock_timeout = 1; DROP SCHEMA acme CASCADE")
            Store(other).run("ROLLBACK")
        note("kept")

    configure(ROUTES={Drop: {"TO": "local", "NAME": "drop"}})
    publish_in("acme", Drop())
    drain_outbox()
    assert notes() == {"acme": ["kept"]}


@committed
def test_a_pooled_connection_sets_its_search_path_again_after_reconnecting(settings):
    settings.TENANT_LIMIT_SET_CALLS = True
    with closing(PooledConnection("default", 30)) as pooled:
        for _ in range(2):
            with pooled.use() as store:
                assert store.column("SHOW search_path") == ["public"]
            pooled.close()


def test_a_tenant_setting_may_name_the_schema_but_not_contradict_it(configure):
    configure(TENANT=lambda: connection.schema_name)
    publish_in("public", Write("shared"))
    publish_in("acme", Write("own"))
    assert list(rows.order_by("id").values_list("tenant", flat=True)) == [None, "acme"]

    configure(TENANT=lambda: 7)
    with pytest.raises(InvalidOption, match="TENANT returned '7' in the schema 'acme'"):
        publish_in("acme", Write("own"))


@pytest.mark.parametrize(
    ("function", "expected"), [(None, {"public": ["in"]}), (lambda event: event.tenant, {"acme": ["in"]})]
)
def test_an_inbound_message_gets_a_schema_only_from_its_sources_function(configure, function, expected):
    configure(SOURCES={"till": {"TRANSPORT": "redis", "TYPES": {"job": Write}, "TENANT": function}})
    parser = Parser(get_catalog(), get_catalog().settings.sources["till"])
    arrival = parser.read(Received(event(1, data={"text": "in"}, tenant="acme")), from_cloudevent)
    with schema_context("beta"):
        store_arrivals(Store.using("default"), parser.source, [arrival])
        drain_outbox()
    assert notes() == expected


@pytest.mark.parametrize("app", ["dirthara_messaging", "dirthara_messaging.apps.MessagingConfig"])
def test_a_check_refuses_the_app_in_tenant_schemas(settings, app):
    settings.TENANT_APPS = [app]
    ((check_id, text),) = findings()
    assert check_id == "E017"
    assert "is in TENANT_APPS" in text

    settings.HAS_MULTI_TYPE_TENANTS = True
    settings.TENANT_TYPES = {"public": {"APPS": settings.SHARED_APPS}, "shop": {"APPS": [app]}}
    ((check_id, text),) = findings()
    assert 'is in TENANT_TYPES["shop"]["APPS"]' in text


def test_a_check_finds_tables_that_were_left_in_a_tenants_schema():
    sql(f"CREATE SCHEMA backup; CREATE TABLE backup.{MESSAGE_TABLE} (); CREATE TABLE acme.{MESSAGE_TABLE} ()")
    ((check_id, text),) = findings(databases=["default"])
    assert check_id == "E015"
    sql(text.partition("then run: ")[2])
    assert findings(databases=["default"]) == []
