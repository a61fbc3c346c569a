import gc
import socket
from datetime import timedelta
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlencode

import psutil
import pytest
from django.db import connection, transaction
from django.utils import timezone
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from dirthara_messaging import outbox, prometheus
from dirthara_messaging.models import OutboxDestination
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.memory import peak_memory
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


def scrape_port(port, query=""):
    client = HTTPConnection("127.0.0.1", port, timeout=10)
    client.request("GET", f"/metrics?{query}")
    with client.getresponse() as response:
        return samples(response.read())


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


@pytest.fixture
def register(transactional_db):
    """Registers the metrics as a web process does, and returns a function that scrapes them."""
    registries = [CollectorRegistry(auto_describe=True)]

    def register():
        prometheus.register_metrics(registries[0])
        return lambda: samples(generate_latest(registries[0]))

    yield register
    # Its receivers would listen in on other tests.
    registries.clear()
    prometheus._register_once.cache_clear()
    gc.collect()


def test_a_web_process_registers_without_a_query_and_counts_what_it_publishes(register, django_assert_num_queries):
    with django_assert_num_queries(0):
        register()
        scrape = register()
    assert scrape()["published_total", "local"] == 0

    with transaction.atomic():
        commit([Job(1), Parcel(2), Job(3)])
        with transaction.atomic():
            commit(map(Job, range(1_500)))
            transaction.set_rollback(True)

    assert (scrape()["published_total", "local"], scrape()["published_total", "remote"]) == (2, 1)


@pytest.mark.parametrize("publish_all", [outbox.publish_many, lambda messages: list(map(outbox.publish, messages))])
def test_counting_keeps_no_payload_until_the_commit(register, publish_all):
    scrape = register()
    with peak_memory() as peak, transaction.atomic():
        publish_all(Parcel(number, "x" * 100_000) for number in range(300))
    assert (scrape()["published_total", "remote"], peak.bytes < 15_000_000) == (300, True)


def test_a_scrape_can_ask_for_metrics_by_name(transactional_db, spawn):
    port = free_port()
    spawn("outbox_dispatch", "--metrics-port", port).wait_for_output("serves")
    names = ["dirthara_outbox_database_up", "dirthara_outbox_failed_total", "python_info"]

    found = scrape_port(port, urlencode({"name[]": names}, doseq=True))

    assert {name for name, *_ in found} == {"database_up", "failed_total", "python_info"}


def test_a_dispatcher_serves_its_counters_and_latency(broker, configure, spawn):
    configure(RETRY_SCHEDULE=[0])
    port = free_port()
    dispatcher = spawn("outbox_dispatch", "--metrics-port", port).wait_for_output("serves")

    scrape = partial(scrape_port, port)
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
