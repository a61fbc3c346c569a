"""Sessions that end, servers that restart, and connections that go silent."""

import signal

import pytest
from django.db import connection

from tests.support.databases import databases_with, private_database
from tests.support.outbox import commit, effects, rows, wait_for_deliveries
from tests.support.proxy import Proxy
from tests.support.sessions import end_other_sessions, other_sessions
from tests.support.traffic import assert_traffic_arrives, publish_traffic
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.only_on("postgresql", "mysql")


@pytest.fixture
def proxy(transactional_db):
    database = connection.settings_dict
    port = database["PORT"] or {"postgresql": 5432, "mysql": 3306}[connection.vendor]
    with Proxy(database["HOST"] or "127.0.0.1", port) as proxy:
        yield proxy


@pytest.fixture
def dispatch_through_proxy(proxy, broker, configure, spawn):
    configure(LEASE_SECONDS=2, SEND_TIMEOUT=15)
    return lambda: spawn("outbox_dispatch", DATABASES=databases_with(HOST="127.0.0.1", PORT=proxy.port))


def test_ended_sessions_cost_no_attempt_and_repeat_no_write(broker, configure, spawn):
    configure(LEASE_SECONDS=1)
    dispatcher = spawn("outbox_dispatch")
    publish_traffic(script="sleep 0.01")
    for progress in (10, 40):
        wait_until(lambda progress=progress: len(effects()) >= progress)
        assert end_other_sessions()

    assert_traffic_arrives(broker, repeats=True)
    assert not rows.exclude(attempts=1)
    assert dispatcher.stop() == 0


@pytest.mark.only_on("postgresql")
def test_wake_ups_resume_after_the_listening_session_alone_ends(broker, configure, spawn):
    configure(POLL_SECONDS=3_600)
    spawn("outbox_dispatch")
    listening = "query LIKE 'LISTEN%%' AND state = 'idle'"
    wait_until(lambda: other_sessions(listening))

    ended = end_other_sessions(listening)
    commit([Parcel(1)])
    wait_for_deliveries(1, timeout=10)
    wait_until(lambda: set(other_sessions(listening)) - set(ended))
    commit([Parcel(2)])

    wait_for_deliveries(2, timeout=10)


@pytest.mark.slow
@pytest.mark.service("private-db")
@pytest.mark.parametrize("end", ["stop", "crash"])
def test_it_carries_on_after_the_server_restarts(broker, configure, spawn, end):
    configure(LEASE_SECONDS=1)
    with private_database() as server:
        dispatcher = spawn("outbox_dispatch")
        publish_traffic(script="sleep 0.02")
        wait_until(lambda: len(effects()) > 10)
        connection.close()

        getattr(server, end)()
        dispatcher.wait_for_output('"default" is failing')
        server.start()

        assert_traffic_arrives(broker, repeats=True)
        assert not rows.exclude(attempts=1)
        assert dispatcher.stop() == 0
        assert dispatcher.output.count("is failing") == dispatcher.output.count("is back") <= 3


@pytest.mark.slow
@pytest.mark.service("private-db")
def test_sigterm_ends_it_promptly_while_the_server_is_away(broker, spawn):
    with private_database() as server:
        dispatcher = spawn("outbox_dispatch")
        commit([Parcel(1)])
        wait_for_deliveries(1)
        connection.close()
        server.crash()
        dispatcher.wait_for_output('"default" is failing')

        assert dispatcher.stop(timeout=5) == 0


@pytest.mark.slow
@pytest.mark.parametrize("last_words", [None, b"claims = claims + 1", b"testapp_effect", b"delivered_at IS NULL"])
def test_it_gives_up_silent_connections_and_makes_new_ones(broker, proxy, dispatch_through_proxy, last_words):
    """When idle, in a claim that holds the destination's lock, in a handler, and just before the handler's commit."""
    dispatcher = dispatch_through_proxy()
    publish_traffic(3)
    wait_for_deliveries(6)

    proxy.go_silent(after=last_words)
    publish_traffic(27, start=3)
    dispatcher.wait_for_output('"default" is failing')
    ignored = proxy.ignored
    wait_until(lambda: proxy.ignored > ignored)
    proxy.come_back()

    assert_traffic_arrives(broker, 30, repeats=True)
    assert not rows.exclude(attempts=1)
    assert dispatcher.stop() == 0


@pytest.mark.slow
def test_sigterm_ends_it_after_its_grace_while_the_database_is_silent(proxy, dispatch_through_proxy):
    dispatcher = dispatch_through_proxy()
    proxy.go_silent(after=b"testapp_effect")
    commit([Job(1)])
    wait_until(lambda: proxy.is_silent)

    assert dispatcher.stop() == 0
    assert effects() == []


@pytest.mark.slow
def test_a_frozen_holder_of_the_destinations_lock_loses_it(broker, configure, spawn):
    configure(LEASE_SECONDS=2)
    commit([Parcel(0)], key="first")
    assert spawn("outbox_dispatch", "--once").wait(30) == 0
    holder = spawn(
        "shell",
        "--command",
        "import os, signal\n"
        "from dirthara_messaging.store.pool import PooledConnection\n"
        "with PooledConnection('default', 2).use() as store, store.transaction():\n"
        "    store.lock_destination('remote')\n"
        "    print('locked')\n"
        "    os.kill(os.getpid(), signal.SIGSTOP)\n",
    ).wait_for_output("locked")

    commit(map(Parcel, range(1, 10)), key="second")
    spawn("outbox_dispatch")
    wait_for_deliveries(10, timeout=30)
    holder.send_signal(signal.SIGCONT)

    assert broker.numbers == list(range(10))
    assert holder.wait(30) != 0
