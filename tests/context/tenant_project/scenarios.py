"""Tests that need this project's settings, so they run in a pytest process of their own."""

import json
from contextlib import closing
from dataclasses import dataclass
from uuid import UUID

import pytest
from django.contrib.auth.models import User
from django.core import checks
from django.db import OperationalError, connection, connections, transaction
from django.test import Client
from django_tenants.utils import schema_context, tenant_context

from dirthara_messaging import compat, message_handler, outbox
from dirthara_messaging.cqrs import command_bus
from dirthara_messaging.exceptions import DispatchError, InvalidOption, PermanentFailure
from dirthara_messaging.inbox.parsing import Parser
from dirthara_messaging.inbox.storing import store_arrivals
from dirthara_messaging.models import OutboxDestination, OutboxMessage
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.schema import MESSAGE_TABLE
from dirthara_messaging.store import Store
from dirthara_messaging.store.pool import PooledConnection
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from dirthara_messaging.transports import Received, from_cloudevent
from tests.admin.pages import LIST, OVERVIEW, act, changelist, confirm, listed, row_url, said
from tests.support.commands import manage
from tests.transports.helpers import event

from .customers.models import Customer, Domain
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


ANN = "ann@example.com"


def row_for_each(**fields):
    """Acme's, Beta's and one without a tenant."""
    return [Row(message=Write(ANN), tenant=tenant, **fields) for tenant in (*NAMES, None)]


def stored_for_others():
    return list(rows.exclude(tenant="acme").order_by("id").values())


def manage_in(schema, command, *arguments):
    return manage("tenant_command", command, f"--schema={schema}", *arguments)


@pytest.fixture
def superuser_at(customers):
    """Schema -> a client on its domain. All have the same user name."""
    Customer.objects.bulk_create([Customer(schema_name="public")])
    user, clients = User.objects.create_superuser("admin"), {}
    for customer in Customer.objects.all():
        domain = Domain.objects.create(tenant=customer, domain=f"{customer.schema_name}.test").domain
        clients[customer.schema_name] = client = Client(headers={"host": domain})
        client.force_login(user)
    return clients


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        (["outbox_erase", "--contains", ANN], {"delivered": True}),
        (["outbox_discard", "--all"], {"failed": True}),
        (["outbox_retry", "--all"], {"failed": True}),
        (["outbox_replay", "--tenant", "acme"], {"delivered": True}),
        (["outbox_replay", "--all"], {"delivered": True}),
        (["outbox_recover_stale"], {"stale": True}),
    ],
)
def test_a_command_changes_only_the_active_tenants_rows(arguments, fields):
    row_for_each(**fields)
    before = stored_for_others()
    assert manage_in("acme", *arguments, "--noinput", "--json").json["count"] == 1
    assert stored_for_others() == before


def test_a_new_receiver_is_given_only_the_active_tenants_events(configure):
    @dataclass
    class Joined:
        pass

    configure(DESTINATIONS={"archive": {"TRANSPORT": "none"}}, EVENTS={Joined: {"TO": ["archive"], "NAME": "joined"}})
    for tenant in NAMES:
        Row(name="joined", destination="old", tenant=tenant, delivered=True)
    assert manage_in("acme", "outbox_replay", "--to", "archive").code == 0
    assert [row.tenant for row in rows.filter(destination="archive")] == ["acme"]


def test_a_command_shows_only_the_active_tenants_rows():
    _, other, _ = row_for_each(failed=True)
    assert len(manage("outbox_inspect", "--json").json) == 3
    assert [row["tenant"] for row in manage_in("acme", "outbox_inspect", "--json").json] == ["acme"]
    assert "No matching row" in manage_in("acme", "outbox_inspect", "--id", other.message_id).err
    assert "no such message" in manage_in("acme", "outbox_retry", other.message_id).err
    assert "For the tenant 'beta', use the public schema" in manage_in("acme", "outbox_inspect", "--tenant=beta").err


def test_erasing_in_a_schema_needs_a_filter_and_leaves_what_is_shared():
    own = Row(message=Write(ANN), tenant="acme")
    Row(message_id=own.message_id, destination="elsewhere", tenant="beta")
    OutboxDestination.objects.update_or_create(name="local", defaults={"last_error": f"Refused {ANN}"})
    with schema_context("beta"):
        command_bus.dispatch(Greet("1"))

    assert "Say what to erase" in manage_in("acme", "outbox_erase", "--noinput").err
    assert "For --stored-results, use" in manage_in("acme", "outbox_erase", "--contains=a", "--stored-results").err
    result = manage_in("acme", "outbox_erase", "--contains", ANN, "--contains=Hello", "--noinput", "--json")

    assert [result.json[name] for name in ("count", "other_rows", "outages")] == [1, [], []]
    assert "stored_results_left" not in result.json
    assert "use the public schema" in result.err
    assert ANN in OutboxDestination.objects.get(name="local").last_error


@pytest.mark.parametrize("command", ["dispatch --once", "consume till --once", "prune", "ready", "history"])
def test_a_command_for_all_tenants_is_refused_in_a_schema(command):
    result = manage_in("acme", *f"outbox_{command}".split())
    assert (result.code, result.out) == (1, "")
    assert "Run it once in the public schema" in result.err


def test_the_routes_are_printed_in_any_schema():
    assert "Write" in manage_in("acme", "messaging_routes").out


def test_the_admin_shows_a_tenant_only_its_own_rows(superuser_at):
    own = Row(tenant="acme", destination="local", failed=True)
    other = Row(tenant="beta", destination="beta-hook", name="beta.Secret", failed=True, last_error="beta's error")
    shared = Row(destination="local", failed=True)
    OutboxDestination.objects.update_or_create(name="local", defaults={"last_error": "Refused beta's message"})
    acme, public = superuser_at["acme"], superuser_at["public"]

    assert listed(acme) == listed(acme, tenant="acme") == [own.pk]
    assert listed(public) == [shared.pk, other.pk, own.pk]
    assert "use the public schema" in changelist(acme, tenant="beta").problem
    for url in (LIST, OVERVIEW, row_url(other)):
        assert "beta" not in acme.get(url, follow=True).text
        assert "beta" in public.get(url).text
    assert "Refused beta" in public.get(OVERVIEW).text


def test_the_admin_changes_only_the_tenants_rows(superuser_at):
    _, other, shared = row_for_each(failed=True)
    before, acme = stored_for_others(), superuser_at["acme"]

    assert said(act(acme, "retry", other, shared))[0].startswith("No row was changed.")
    assert said(act(acme, "retry")) == ["1 row will be retried now."]
    assert said(confirm(acme, act(acme, "erase"))) == ["1 row was erased."]
    assert stored_for_others() == before


def test_the_history_hides_other_tenants_rows_from_a_user_of_the_same_name(superuser_at):
    own, other, _ = row_for_each(failed=True)
    for schema in NAMES:
        act(superuser_at[schema], "retry")

    for schema, expected in {"acme": [own], "beta": [other], "public": [other, own]}.items():
        entries = superuser_at[schema].get(f"{LIST}history/").context["entries"]
        assert [row[2] for entry in entries for row in entry["rows"]] == [UUID(str(row.message_id)) for row in expected]
