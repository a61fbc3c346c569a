"""What compat.py assumes about Django and asgiref. If one of these fails after an upgrade, they have changed."""

import asyncio
import inspect
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
from asgiref.sync import async_to_sync
from django.contrib import admin
from django.contrib.admin import helpers
from django.contrib.admin.views.main import ChangeList
from django.core.management.base import BaseCommand
from django.db import Error, IntegrityError, close_old_connections, connections, migrations, transaction
from django.db.migrations.state import ProjectState
from django.db.models import Index, Window
from django.db.models.functions import RowNumber
from django.db.models.signals import post_save
from django.dispatch import Signal
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path, resolve, reverse

from dirthara_messaging import compat
from dirthara_messaging.models import OutboxMessage
from tests import testapp
from tests.cqrs.app.models import Order, RushOrder
from tests.cqrs.support import rolled_back
from tests.testapp.models import Effect

committed = pytest.mark.django_db(transaction=True)


@pytest.fixture
def connection():
    return connections["default"]


@pytest.fixture
def copied(transactional_db, connection):
    with closing(compat.copy_connection(connection)) as copy:
        yield copy


def depth(connection):
    return compat.in_transaction(connection), compat.in_atomic_block(connection), compat.in_nested_block(connection)


def select_one(connection):
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
        return cursor.fetchone()[0]


@committed
def test_how_deep_in_transactions_a_connection_is(connection):
    assert depth(connection) == (False, False, False)
    with transaction.atomic():
        assert depth(connection) == (True, True, False)
        with transaction.atomic(savepoint=False):
            assert depth(connection) == (True, True, True)
    transaction.set_autocommit(False)
    manual = depth(connection)
    transaction.set_autocommit(True)
    assert manual == (True, False, False)


def test_a_test_cases_own_transaction_does_not_count(db, connection):
    assert not compat.in_transaction(connection)
    with transaction.atomic():
        assert compat.in_transaction(connection)


@committed
def test_a_write_transaction_commits_and_rolls_back_like_atomic(connection):
    with compat.WriteTransaction(connection):
        Effect.objects.create(number=1)
        with suppress(KeyError), compat.WriteTransaction(connection):
            Effect.objects.create(number=2)
            raise KeyError
    assert [effect.number for effect in Effect.objects.all()] == [1]


@committed
@pytest.mark.only_on("sqlite")
def test_only_a_write_transaction_has_sqlites_lock_from_its_start(connection):
    connection.close()
    with closing(sqlite3.connect(connection.settings_dict["NAME"], timeout=0)) as rival:
        with compat.WriteTransaction(connection), pytest.raises(sqlite3.OperationalError, match="locked"):
            rival.execute("BEGIN IMMEDIATE")
        with transaction.atomic():
            rival.execute("BEGIN IMMEDIATE")
            rival.rollback()


@committed
def test_a_watch_sees_each_kind_of_rollback(connection):
    with rolled_back():
        outer = compat.TransactionWatch(connection)
        with rolled_back():
            inner = compat.TransactionWatch(connection)
        assert (outer.rolled_back, inner.rolled_back) == (False, True)
    assert (outer.rolled_back, outer.committed) == (True, False)
    with transaction.atomic():
        cut_off = compat.TransactionWatch(connection)
        connection.close()
    assert cut_off.rolled_back


@committed
def test_a_watch_sees_a_commit_that_a_plain_hook_misses(connection):
    """Should the plain hook ever run here, the watch need no longer move itself to the front."""
    ran = []
    with suppress(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        transaction.on_commit(lambda: ran.append("plain"), robust=True)
        watch = compat.TransactionWatch(connection, lambda: ran.append("watch"))
    assert (watch.committed, watch.rolled_back, ran) == (True, False, ["watch"])


def test_in_a_test_case_a_watch_keeps_its_place_and_never_commits(db, connection, django_capture_on_commit_callbacks):
    transaction.on_commit(print)
    with django_capture_on_commit_callbacks(execute=True) as hooks, transaction.atomic():
        watch = compat.TransactionWatch(connection)
    assert (hooks, watch.committed) == ([watch], False)


def test_a_recent_hook_is_found_until_it_is_rolled_back(db, connection):
    with rolled_back():
        watch = compat.TransactionWatch(connection)
        transaction.on_commit(print)
        assert compat.recent_commit_hook(connection, compat.TransactionWatch) is watch
    assert compat.recent_commit_hook(connection, compat.TransactionWatch) is None


def test_an_imitated_commit_runs_hooks_once_and_checks_constraints(db, connection, django_capture_on_commit_callbacks):
    ran = []
    with django_capture_on_commit_callbacks(execute=True), compat.imitating_commit(connection):
        transaction.on_commit(lambda: ran.append(1))
    assert ran == [1]
    with pytest.raises(IntegrityError), transaction.atomic(), compat.imitating_commit(connection):
        Effect.objects.create(number=1, parent_id=10**6)


def test_a_copy_has_its_own_settings_and_session_and_serves_any_thread(connection, copied):
    assert compat.settings_of(copied) == compat.settings_of(connection)
    assert compat.settings_of(copied)["OPTIONS"] is not compat.settings_of(connection)["OPTIONS"]
    assert compat.driver_of(copied) is None
    compat.connect(copied)
    assert compat.driver_of(copied) not in (None, compat.driver_of(connection))
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(select_one, copied).result() == 1


def test_a_connection_knows_its_driver_its_cursors_and_its_test_database(copied):
    with copied.cursor() as cursor:
        assert compat.connection_of(cursor) is copied
    assert type(compat.driver_of(copied)).__module__.startswith(compat.driver_name(copied).partition(".")[0])
    assert "test_dirthara" in compat.settings_of(copied)["NAME"]


def test_changed_settings_apply_to_the_next_session(copied):
    compat.settings_of(copied)["AUTOCOMMIT"] = False
    assert not copied.get_autocommit()


def test_a_thread_has_only_the_connections_that_it_used():
    def use_one():
        return compat.thread_connections(), [connections["other"]], compat.thread_connections()

    with ThreadPoolExecutor(1) as new_thread:
        before, used, after = new_thread.submit(use_one).result()
    assert (before, after) == ([], used)


@pytest.mark.only_on("mysql")
@pytest.mark.parametrize("level", ["read committed", "serializable", None])
def test_mysqls_isolation_level_is_known_once_connected(copied, level):
    compat.settings_of(copied)["OPTIONS"]["isolation_level"] = level
    compat.connect(copied)
    assert compat.mysql_isolation_level(copied) == level


def test_a_broken_transaction_is_refused(db, connection):
    with transaction.atomic():
        compat.require_unbroken_transaction(connection)
        transaction.set_rollback(True)
        with pytest.raises(transaction.TransactionManagementError):
            compat.require_unbroken_transaction(connection)


def test_a_forced_close_ends_the_session_and_the_next_query_opens_another(copied):
    compat.connect(copied)
    driver = compat.driver_of(copied)
    assert compat.is_usable(copied)
    compat.force_close(copied)
    assert compat.driver_of(copied) is None
    with pytest.raises(Error), compat.driver_errors(copied):
        driver.cursor().execute("SELECT 1")
    assert select_one(copied) == 1


@pytest.mark.only_on("postgresql", "mysql")
def test_a_session_that_has_ended_is_not_usable(copied):
    compat.connect(copied)
    compat.driver_of(copied).close()
    assert not compat.is_usable(copied)
    with suppress(Error):
        compat.force_close(copied)


@committed
def test_close_old_connections_spares_a_transaction_only_while_close_is_ignored(connection):
    with transaction.atomic():
        assert [compat.ignore_close(connection), compat.ignore_close(connection)] == [True, False]
        close_old_connections()
        compat.allow_close(connection)
        assert not transaction.get_rollback()
        close_old_connections()
        assert transaction.get_rollback()


def test_a_listed_execute_wrapper_sees_each_statement(copied):
    seen = []
    compat.connect(copied)
    compat.execute_wrappers(copied).append(lambda execute, sql, *rest: seen.append(sql) or execute(sql, *rest))
    assert (select_one(copied), seen) == (1, ["SELECT 1"])


def test_a_statement_that_we_run_ourselves_passes_the_wrappers_and_raises_djangos_errors(copied):
    seen = []
    with copied.cursor() as cursor, copied.execute_wrapper(lambda run, sql, *rest: seen.append(sql) or run(sql, *rest)):
        with pytest.raises(Error):
            compat.execute_with(lambda sql, *_: compat.driver_of(copied).cursor().execute(sql), cursor, "NO SQL")
        assert seen == ["NO SQL"]


def test_the_query_log_can_be_cleared(copied, settings):
    settings.DEBUG = True
    select_one(copied)
    assert copied.queries
    compat.clear_query_log(copied)
    assert not copied.queries


def test_only_mysql_lacks_partial_indexes(connection):
    assert compat.supports_partial_indexes(connection) == (connection.vendor != "mysql")


@committed
def test_the_stack_tells_who_is_calling(connection):
    seen = []

    def look(*args, **kwargs):
        seen.append((compat.in_commit_hook(), compat.instance_being_saved(), compat.running_migration()))

    look()
    with transaction.atomic():
        transaction.on_commit(look)
    post_save.connect(look, Effect)
    effect = Effect.objects.create(number=1)
    post_save.disconnect(look, Effect)
    migration = migrations.Migration("0001_look", "testapp")
    migration.operations = [migrations.RunPython(look)]
    with connection.schema_editor() as editor:
        migration.apply(ProjectState(), editor)
    assert seen == [(False, None, None), (True, None, None), (False, effect, None), (False, None, migration)]


def test_a_child_models_root_is_its_parent():
    assert (compat.root_model(Order), compat.root_model(RushOrder)) == (Order, Order)


def test_a_signal_has_receivers_only_while_one_is_connected():
    signal = Signal()

    def receive(**kwargs):
        pass

    signal.connect(receive)
    assert compat.has_receivers(signal)
    signal.disconnect(receive)
    assert not compat.has_receivers(signal)


def test_the_settings_module_is_found_under_overrides(settings):
    module = settings.SETTINGS_MODULE
    with override_settings(DEBUG=True), override_settings(USE_TZ=True):
        assert compat.settings_module() == module != "django"


def unavailable(request, quiet):
    response = HttpResponse(status=503)
    if quiet:
        compat.skip_error_log(response)
    return response


urlpatterns = [path("<int:quiet>/", unavailable)]


@pytest.mark.urls(__name__)
def test_an_error_response_can_stay_out_of_the_log(client, caplog):
    client.get("/0/")
    client.get("/1/")
    assert caplog.messages == ["Service Unavailable: /0/"]


def test_what_was_done_to_a_queryset(db):
    Effect.objects.bulk_create(Effect(number=number) for number in (1, 2))
    plain = Effect.objects.annotate(place=Window(RowNumber(), order_by="id"))
    fixed = [plain[:1], plain.union(plain), plain.distinct("number"), plain.filter(place=1)]

    kinds = (plain, plain.values(), plain.values_list("id"), Order.objects.all())
    assert [compat.yields_instances(rows, Effect) for rows in kinds] == [True, False, False, False]
    assert [compat.is_filtered(rows) for rows in (plain, plain.exclude(number=1), plain.none())] == [False, True, True]
    assert [compat.can_be_narrowed(rows) for rows in (plain, *fixed)] == [True, False, False, False, False]
    for rows in (plain, plain.reverse()):
        assert [effect.number for effect in compat.without_reverse(rows).order_by("number")] == [1, 2]


def test_the_helpers_format_and_parse_as_expected():
    moment = datetime(2020, 1, 2, 3, 4, tzinfo=UTC)
    assert (compat.date_format(moment, "Y-m-d"), compat.time_format(moment, "H:i")) == ("2020-01-02", "03:04")
    assert compat.number_format(1234, force_grouping=True) == "1,234"
    assert compat.timesince(moment, moment + timedelta(minutes=61), depth=1) == "1\xa0hour"
    assert compat.parse_http_date_safe("Thu, 02 Jan 2020 03:04:00 GMT") == moment.timestamp()
    assert compat.parse_http_date_safe("soon") is None
    assert [compat.module_has_submodule(testapp, name) for name in ("messaging", "other")] == [True, False]


def test_the_admins_form_and_addresses():
    assert compat.ACTION_CHECKBOX_NAME == helpers.ACTION_CHECKBOX_NAME
    assert set(compat.action_form(admin.ModelAdmin(Effect, admin.site)).fields) == {"action", "select_across"}
    assert (compat.quote_object_id("a_b:7"), compat.unquote_object_id("a_5Fb_3A7")) == ("a_5Fb_3A7", "a_b:7")


def test_a_rows_page_is_told_the_query_of_its_list(rf):
    request = rf.get("/", {"state": "failed"})
    request.resolver_match = resolve(reverse("admin:dirthara_messaging_outboxmessage_changelist"))
    passed_on = admin.ModelAdmin(OutboxMessage, admin.site).get_preserved_filters(request)
    assert compat.change_list_query(rf.get(f"/?{passed_on}")) == "state=failed"


def test_a_finished_pattern_calls_its_decorated_view():
    pattern = path("", unavailable)
    compat.decorate_view(pattern, lambda view: partial(view, quiet=False))
    assert pattern.resolve("").func(None).status_code == 503


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        (ChangeList.get_filters_params, "self params"),
        (ChangeList.get_queryset, "self request exclude_parameters"),
        (ChangeList.get_results, "self request"),
        (ChangeList.url_for_result, "self result"),
        (admin.ModelAdmin.get_object, "self request object_id from_field"),
        (admin.ModelAdmin.render_change_form, "self request context add change form_url obj"),
        (admin.ModelAdmin.get_model_perms, "self request"),
        (Index.create_sql, "self model schema_editor using kwargs"),
        (BaseCommand.run_from_argv, "self argv"),
    ],
)
def test_an_overridden_method_has_the_same_parameters(method, parameters):
    assert list(inspect.signature(method).parameters) == parameters.split()


def test_our_change_list_sets_all_that_djangos_does(rf, admin_user):
    request = rf.get("/")
    request.user = admin_user
    djangos = admin.ModelAdmin(Effect, admin.site).get_changelist_instance(request)
    ours = admin.site.get_model_admin(OutboxMessage).get_changelist_instance(request)
    # Our pages are found by position, so they have no paginator.
    assert vars(djangos).keys() - vars(ours).keys() == {"paginator"}


def test_a_querysets_filters_become_sql(db, connection):
    Effect.objects.bulk_create(Effect(number=number) for number in range(4))
    sql, params = compat.where_clause(Effect.objects.filter(number__gt=1).exclude(number=3))
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT number FROM {Effect._meta.db_table} WHERE {sql}", params)
        assert list(cursor.fetchall()) == [(2,)]


def test_everything_in_compat_is_tested_here():
    defined = re.findall(r"^(?:def|class) ([A-Za-z]\w*)", inspect.getsource(compat), re.MULTILINE)
    assert set(defined) - set(re.findall(r"compat\.(\w+)", Path(__file__).read_text())) == set()


def test_async_to_sync_runs_on_the_given_loop_only_within_the_block():
    async def which_loop():
        return asyncio.get_running_loop()

    with closing(asyncio.new_event_loop()) as loop:
        running = threading.Event()
        loop.call_soon(running.set)
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            running.wait()
            with compat.async_to_sync_on(lambda: loop):
                inside = async_to_sync(which_loop)()
            outside = async_to_sync(which_loop)()
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
    assert inside is loop
    assert outside is not loop


def test_a_connection_is_lost_only_if_it_failed_and_does_not_answer(copied):
    assert not compat.is_lost(copied)
    with pytest.raises(Error), copied.cursor() as cursor:
        cursor.execute("SELECT * FROM no_such_table")
    assert not compat.is_lost(copied)
    compat.force_close(copied)
    assert compat.is_lost(copied)


def test_django_tenants_connection_is_switched_and_gets_its_tenant_back():
    from django_tenants.postgresql_backend.base import DatabaseWrapper, FakeTenant

    own = DatabaseWrapper(dict(connections["default"].settings_dict))
    own.set_tenant(acme := FakeTenant("acme"), include_public=False)
    with compat.in_public_schema(own):
        assert compat.schema_of(own) == "public"
        compat.set_tenant(own, FakeTenant("beta"))
        assert (compat.schema_of(own), own.include_public_schema) == ("beta", True)
    assert (own.tenant, own.include_public_schema) == (acme, False)
    assert compat.schema_of(connections["default"]) is None
