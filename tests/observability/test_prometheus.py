import gc
import socket
from datetime import timedelta
from http.client import HTTPConnection

import psutil
import pytest
from django.db import connection
from django.utils import timezone
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from dirthara_messaging import prometheus
from dirthara_messaging.models import OutboxDestination
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.outbox import commit, wait_for_deliveries
from tests.support.servers import free_port
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel


def samples(text):
    """(name without the prefix, destination, state) -> value"""
    return {
        (name.removeprefix("dirthara_outbox_"), *filter(None, map(labels.get, ("destination", "state")))): value
        for family in text_string_to_metric_families(text.decode())
        for name, labels, value, *_ in family.samples
    }


@pytest.fixture
def registry():
    registry = CollectorRegistry()
    registry.register(prometheus.BacklogCollector(count_limit=2))
    return registry


def test_the_gauges_show_each_destinations_backlog(db, registry, configure):
    configure(DESTINATIONS={"remote": {"TRANSPORT": "log"}, "archive": {"TRANSPORT": "none"}})
    an_hour_ago = timezone.now() - timedelta(hours=1)
    OutboxMessageFactory.create_batch(3, failed=True)
    OutboxMessageFactory(stale=True)
    for name in ("remote", "archive", 'odd"\n'):
        OutboxMessageFactory(destination=name, due_at=an_hour_ago)
    OutboxDestination.objects.create(name="remote", down_since=an_hour_ago, last_error="refused")

    found = samples(generate_latest(registry))

    assert (found["rows", "local", "failed"], found["stale_claims", "local"], found["database_up",]) == (2, 1, 1)
    assert [found["rows", name, "due"] for name in ("local", "remote", "archive", 'odd"\n')] == [0, 1, 1, 1]
    assert (found["destination_down", "remote"], found["destination_down", "local"]) == (1, 0)
    assert found["oldest_due_age_seconds", "remote"] == pytest.approx(3600, abs=60)
    assert ("oldest_due_age_seconds", "archive") not in found


def test_a_database_that_is_down_is_a_metric_not_an_error(transactional_db, registry, monkeypatch):
    connection.close()
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "NAME", "/no/such_database")

        assert samples(generate_latest(registry)) == {("database_up",): 0}


def test_a_web_process_registers_without_a_query_and_counts_what_it_publishes(
    transactional_db, django_assert_num_queries
):
    registry = CollectorRegistry(auto_describe=True)
    try:
        with django_assert_num_queries(0):
            prometheus.register_metrics(registry)
            prometheus.register_metrics(registry)
        assert samples(generate_latest(registry))["published_total", "local"] == 0

        commit([Job(1), Job(2)])

        assert samples(generate_latest(registry))["published_total", "local"] == 2
    finally:
        # Its receivers would listen in on other tests.
        del registry
        prometheus._register_once.cache_clear()
        gc.collect()


def test_a_dispatcher_serves_its_counters_and_latency(broker, configure, spawn):
    configure(RETRY_SCHEDULE=[0])
    port = free_port()
    dispatcher = spawn("outbox_dispatch", "--metrics-port", port).wait_for_output("serves")

    def scrape():
        client = HTTPConnection("127.0.0.1", port, timeout=10)
        client.request("GET", "/metrics")
        with client.getresponse() as response:
            return samples(response.read())

    assert scrape()["failed_total", "local"] == 0
    commit([Parcel(1, "sleep 0.2"), Parcel(2, "fail 1"), Job(3, "permanent")])
    wait_for_deliveries(2)
    wait_until(lambda: scrape()["delivery_latency_seconds_count", "remote"] == 2 and scrape()["failed_total", "local"])

    found = scrape()
    assert [found[f"{name}_total", "remote"] for name in ("delivered", "retried", "failed")] == [2, 1, 0]
    assert (found["failed_total", "local"], found["rows", "local", "failed"]) == (1, 1)
    assert 0.2 <= found["delivery_latency_seconds_sum", "remote"] < 120
    assert dispatcher.stop() == 0


def test_the_server_listens_on_loopback_unless_told_otherwise(spawn):
    dispatcher = spawn("outbox_dispatch", "--metrics-port", port := free_port()).wait_for_output("serves")

    sockets = psutil.Process(dispatcher.pid).net_connections()

    assert [tuple(each.laddr) for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", port)]


def test_a_port_in_use_is_one_clear_error(spawn):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        dispatcher = spawn("outbox_dispatch", "--metrics-port", port := taken.getsockname()[1])
        assert dispatcher.wait(30) == 1

    assert f"Cannot serve metrics on 127.0.0.1:{port}: Address already in use" in dispatcher.output
    assert "Traceback" not in dispatcher.output
