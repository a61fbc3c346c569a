"""Django's psycopg pool, PgBouncer, and PostgreSQL's drivers."""

import pytest
from django.db import connection

from tests.support.databases import default_database
from tests.support.outbox import commit, effects, rows, wait_for_deliveries
from tests.support.servers import PgBouncer
from tests.support.traffic import assert_traffic_arrives, publish_traffic
from tests.support.waiting import wait_until
from tests.testapp.messages import Job

pytestmark = pytest.mark.only_on("postgresql")


@pytest.mark.slow
def test_more_slow_handlers_than_pooled_connections_keep_their_leases(configure, spawn, tmp_path):
    configure(CONCURRENCY=8, LEASE_SECONDS=2, POLL_SECONDS=0.05)
    with default_database(OPTIONS={"pool": {"min_size": 1, "max_size": 4, "timeout": 2}}):
        dispatcher = spawn("outbox_dispatch")
        commit(Job(number, f"touch {tmp_path}/running-{number}, wait {tmp_path}/go") for number in range(8))
        wait_until(lambda: len(list(tmp_path.glob("running-*"))) == 8)
        leases = dict(rows.values_list("lease_token", "lease_until"))

        def renewed_for_a_whole_lease():
            return all((row.lease_until - leases[row.lease_token]).total_seconds() > 2 for row in rows.all())

        wait_until(renewed_for_a_whole_lease)
        (tmp_path / "go").touch()
        wait_for_deliveries(8)

        assert sorted(effects()) == list(range(8))
        assert dispatcher.stop() == 0


@pytest.mark.service("pgbouncer")
def test_nothing_depends_on_a_session_behind_pgbouncer(broker, configure, spawn):
    configure(CONCURRENCY=2, RETRY_SCHEDULE=[0])
    with (
        PgBouncer(connection.settings_dict, default_pool_size=4) as bouncer,
        default_database(HOST="127.0.0.1", PORT=bouncer.port, DISABLE_SERVER_SIDE_CURSORS=True),
    ):
        dispatchers = [spawn("outbox_dispatch").wait_for_output("behind a pooler") for _ in range(2)]
        publish_traffic(30, script="fail 1")
        publish_traffic(270, start=30)

        assert_traffic_arrives(broker, 300)
        assert [each.stop() for each in dispatchers] == [0, 0]
        for _ in range(8):
            with connection.cursor() as cursor:
                cursor.execute(
                    "SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN"
                    " ('TimeZone', 'client_encoding', 'DateStyle', 'application_name')"
                    " UNION SELECT pg_listening_channels() UNION SELECT name FROM pg_prepared_statements"
                )
                assert cursor.fetchall() == []


_PUBLISH = """
from datetime import timedelta
from django.db import connection, transaction
from django.utils import timezone
from dirthara_messaging import outbox
from tests.support.traffic import publish_traffic
from tests.testapp.messages import Job, Parcel

publish_traffic(3, script="fail 1")
publish_traffic(180, start=3)
with transaction.atomic():
    outbox.publish(Job(-1), delay=3600, dedup_key="once")
    outbox.publish(Job(-1), delay=3600, dedup_key="once")
    outbox.publish(Parcel(-1), at=timezone.now() + timedelta(hours=1), headers={"a": "100%"})
print("driver:", connection.Database.__name__)
"""


@pytest.mark.parametrize(
    ("driver", "options"),
    [("psycopg", {"server_side_binding": True}), ("psycopg", {"pool": True}), ("psycopg2", {})],
    ids=["server_side_binding", "pool", "psycopg2"],
)
def test_each_driver_publishes_wakes_and_delivers(broker, configure, spawn, driver, options):
    configure(POLL_SECONDS=3_600, RETRY_SCHEDULE=[0])
    choice = ["--settings=tests.store.databases.psycopg2_settings"] if driver == "psycopg2" else []
    with default_database(OPTIONS=options):
        dispatcher = spawn("outbox_dispatch", *choice).wait_for_output("serves")
        publisher = spawn("shell", "--command", _PUBLISH, *choice).wait_for_output(f"driver: {driver}\n")

        assert_traffic_arrives(broker, 183)
        assert rows.pending().count() == 2
        assert (publisher.wait(30), dispatcher.stop()) == (0, 0)
        assert "is failing" not in dispatcher.output
        assert "Could not wake" not in publisher.output
