import os
import runpy
import time
from datetime import timedelta
from functools import partial, wraps

import pytest
from django.db import connection, connections, transaction
from django.test.utils import CaptureQueriesContext
from django.urls import include, path
from django.utils import timezone

from dirthara_messaging import urls
from dirthara_messaging.models import OutboxDestination, OutboxMessage
from dirthara_messaging.operations import readiness
from dirthara_messaging.operations.reader import SEARCH_LIMIT
from dirthara_messaging.schema import Phase
from dirthara_messaging.store import stats
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.bulk import fill
from tests.testapp.messages import Job, Parcel

urlpatterns = [path("outbox/", include("dirthara_messaging.urls"))]
pytestmark = pytest.mark.urls(__name__)


def ago(**span):
    return timezone.now() - timedelta(**span)


@pytest.fixture
def probe(client):
    """The status codes of ready/ and ready/backlog/, and the codes of the checks that failed."""

    def probe():
        process, backlog = client.get("/outbox/ready/"), client.get("/outbox/ready/backlog/")
        assert process.json() == backlog.json()
        checks = process.json()["checks"].values()
        return process.status_code, backlog.status_code, {each["code"] for each in checks if each["status"] == "failed"}

    return probe


def test_the_answer_has_a_stable_shape_and_is_never_cached(db, client):
    response = client.get("/outbox/ready/")

    process = ["settings", "enabled", "transports", "database", "migrated"]
    backlog = ["oldest_due", "stale_claims", "failed_rows", "retrying_rows", "routes", "held_rows"]
    assert response.json() == {
        "status": "ok",
        "checks": {
            name: {"kind": "process" if name in process else "backlog", "status": "ok", "code": "ok"}
            for name in process + backlog
        },
    }
    assert "no-store" in response["Cache-Control"]
    assert (client.head("/outbox/ready/").status_code, client.post("/outbox/ready/").status_code) == (200, 405)


def test_an_absent_dispatcher_with_nothing_overdue_is_ready(db, probe):
    OutboxMessageFactory(message=Job(1), due_at=ago(seconds=200))
    OutboxMessageFactory(message=Job(2), due_at=ago(days=-1), created_at=ago(days=30))
    OutboxMessageFactory(message=Job(3), processing=True, due_at=ago(hours=1))
    OutboxMessageFactory(destination="removed", delivered=True, due_at=ago(days=3))

    assert probe() == (200, 200, set())


def test_rows_that_are_only_stored_never_fail_it(db, probe, configure):
    configure(DESTINATIONS={"remote": {"TRANSPORT": "none"}})
    OutboxMessageFactory(message=Parcel(1), due_at=ago(days=30))

    assert probe() == (200, 200, set())


@pytest.mark.parametrize(
    ("row", "code"),
    [
        ({"failed": True}, "failed_rows"),
        ({"stale": True}, "stale_claims"),
        ({"attempts": 6, "due_at": ago(hours=-1)}, "rows_keep_failing"),
        ({"attempts": 6, "processing": True}, "rows_keep_failing"),
        ({"due_at": ago(seconds=301)}, "rows_overdue"),
        ({"destination": "newer"}, "unknown_rows"),
        ({"destination": "newer", "due_at": ago(days=-1)}, "unknown_rows"),
        ({"name": "testapp.Newer"}, "unknown_rows"),
        ({"version": 2}, "unknown_rows"),
        ({"phase": Phase.HELD, "key": "k"}, "stranded_rows"),
        ({"phase": Phase.HELD}, "stranded_rows"),
    ],
)
def test_a_backlog_that_needs_a_person_keeps_the_site_in_service(db, probe, client, row, code):
    OutboxMessageFactory(message=Job(1), **row)

    assert probe() == (200, 503, {code})
    assert client.get("/outbox/ready/").json()["status"] == "attention"


@pytest.mark.parametrize(
    ("first", "codes"),
    [
        ({"due_at": ago(days=-1)}, set()),
        ({"processing": True}, set()),
        ({"delivered": True, "processing": True}, set()),
        ({"delivered": True, "stale": True}, {"stranded_rows"}),
        ({"delivered": True}, {"stranded_rows"}),
        ({"delivered": True, "in_order": True}, {"stranded_rows"}),
        ({"destination": "remote"}, {"stranded_rows"}),
    ],
)
def test_held_rows_fail_it_only_when_nothing_ahead_will_wake_them(db, probe, first, codes):
    OutboxMessageFactory(message=Job(1), key="k", **first)
    OutboxMessageFactory.create_batch(2, message=Job(2), key="k", phase=Phase.HELD)

    assert probe()[2] == codes


@pytest.mark.parametrize("known", [True, False])
def test_its_queries_do_not_grow_with_the_destinations(db, client, configure, monkeypatch, known):
    # With this, the destinations that the settings know have more rows than one read of the index passes.
    monkeypatch.setattr(stats, "_SKIP_ROWS", 1 if known else 1_000)
    names = [f"to-{number}" for number in range(200)]
    if known:
        configure(DESTINATIONS={name: {"TRANSPORT": "log"} for name in ["remote", *names]})
    phases = (Phase.FAILED, Phase.HELD, Phase.READY)
    OutboxMessage.objects.bulk_create(
        OutboxMessageFactory.build(destination=name, key="k", phase=phase) for name in names for phase in phases
    )

    with CaptureQueriesContext(connection) as queries:
        assert client.get("/outbox/ready/").json()["status"] == "attention"

    assert len(queries) <= 16
    backlogs = [each for each in readiness.check_readiness().overviews[0].backlogs if each.destination in names]
    assert [each.counts[state].value for each in backlogs for state in ("due", "held", "failed")] == [1] * 600


def test_the_thresholds_come_from_the_settings(db, probe, configure):
    OutboxMessageFactory.create_batch(3, message=Job(1), failed=True)
    OutboxMessageFactory(message=Job(1), due_at=ago(seconds=100), attempts=3)

    configure(READINESS={"MAX_FAILED": 2, "MAX_DUE_SECONDS": 90, "MAX_ATTEMPTS": 2})
    assert probe()[2] == {"failed_rows", "rows_overdue", "rows_keep_failing"}
    configure(READINESS={"MAX_FAILED": 3, "MAX_DUE_SECONDS": 200, "MAX_ATTEMPTS": 3})
    assert probe()[2] == set()
    configure(READINESS={"MAX_FAILED": None, "MAX_DUE_SECONDS": None, "MAX_ATTEMPTS": None})
    assert probe()[2] == set()


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"ENABLED": False}, "outbox_disabled"),
        ({"ENVIRONMENT": "prod", "DESTINATIONS": {"remote": {"TRANSPORT": "log"}}}, "transport_not_allowed"),
        ({"BATCH_SIZE": "many"}, "settings_invalid"),
        ({"DATABASES": ["nowhere"]}, "settings_invalid"),
    ],
)
def test_settings_that_cannot_work_fail_both_probes(db, probe, configure, keys, code):
    configure(**keys)

    assert probe() == (503, 503, {code})


def test_a_missing_table_fails_both_probes(without_tables, probe):
    assert probe() == (503, 503, {"not_migrated"})


@pytest.mark.parametrize("atomic_requests", [False, True])
def test_an_unreachable_database_is_a_quiet_503(transactional_db, probe, client, monkeypatch, caplog, atomic_requests):
    connection.close()
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "NAME", "/no/such_database")
        patch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", atomic_requests)
        assert probe() == (503, 503, {"database_unreachable"})
        body = client.get("/outbox/ready/").json()

    assert body["status"] == "unavailable"
    assert body["checks"]["failed_rows"] == {"kind": "backlog", "status": "unknown", "code": "not_checked"}
    assert "such_database" not in str(body)
    assert {(record.name, record.levelname) for record in caplog.records} == {("dirthara_messaging", "WARNING")}
    assert probe() == (200, 200, set())


def test_the_views_stay_non_atomic_where_django_marks_a_wrapper_and_not_the_view(monkeypatch):
    mark = transaction.non_atomic_requests
    monkeypatch.setattr(
        transaction, "non_atomic_requests", lambda alias: lambda view: mark(alias)(wraps(view)(partial(view)))
    )

    patterns = runpy.run_path(urls.__file__, run_name="dirthara_messaging.other_urls")["urlpatterns"]

    assert [each.callback._non_atomic_requests for each in patterns] == [set(connections)] * 2


@pytest.mark.slow
@pytest.mark.only_on("postgresql", "sqlite")
def test_a_locked_table_leaves_the_backlog_unknown_and_the_site_in_service(transactional_db, probe):
    other = connections.create_connection("default")
    with other.cursor() as cursor:
        cursor.execute("BEGIN EXCLUSIVE" if other.vendor == "sqlite" else "BEGIN; LOCK dirthara_outbox_message")
        try:
            assert probe() == (200, 503, set())
        finally:
            cursor.execute("ROLLBACK")
    other.close()


def test_the_body_tells_no_error_name_or_count(db, client):
    OutboxMessageFactory.create_batch(7, destination="acme", name="acme.Invoice", failed=True, last_error="hunter")
    OutboxDestination.objects.create(name="acme", down_since=ago(hours=1), last_error="hunter")

    body = client.get("/outbox/ready/backlog/").text

    assert "failed_rows" in body
    assert not any(word in body for word in ("acme", "hunter", "default", *"0123456789"))


def test_it_needs_no_login_where_every_other_page_does(db, probe, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"]

    assert probe() == (200, 200, set())


class ReadsElsewhere:
    def db_for_read(self, model, **hints):
        return "other"


@pytest.mark.django_db(databases=["default", "other"])
def test_it_reads_each_outbox_database_and_no_replica(probe, configure, settings):
    OutboxMessageFactory.build(message=Job(1), failed=True).save(using="other")
    settings.DATABASE_ROUTERS = [ReadsElsewhere()]
    with CaptureQueriesContext(connections["other"]) as replica:
        assert probe() == (200, 200, set())
    assert not replica.captured_queries

    configure(DATABASES=["default", "other"])
    assert probe() == (200, 503, {"failed_rows"})


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["delivered", "due", "scheduled", "failed", "held"])
def test_its_cost_does_not_grow_with_the_table(transactional_db, shape):
    def seconds():
        started = time.perf_counter()
        assert readiness.check_readiness().overviews
        return time.perf_counter() - started

    # As many as the probe ever reads.
    fill(SEARCH_LIMIT, shape)
    small = min(seconds() for _ in range(15))
    fill(int(os.environ.get("TEST_BIG_TABLE", 200_000)), shape)
    large = min(seconds() for _ in range(15))

    print(f"small: {small * 1000:.1f} ms; large: {large * 1000:.1f} ms")
    assert large < 2 * small + 0.003
