"""Quorum queues and streams, on RabbitMQ 3 and on a RabbitMQ 4 whose new queues are quorum queues."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from django.core.management import CommandError

from dirthara_messaging.exceptions import TransportUnavailable
from dirthara_messaging.testing.conformance import make_envelope

from ..support.databases import default_database, read_only
from ..support.outbox import rows
from ..support.waiting import wait_until
from .helpers import JOBS, event, numbers, reader_of, run, transport_to
from .servers import RABBITMQ_URL, RabbitMQ4
from .streams import RabbitQueue

# Every test has the database, because pytest-django would run the others apart, with a second start of the server.
pytestmark = [
    pytest.mark.service("rabbitmq", "rabbitmq4"),
    pytest.mark.only_on("sqlite"),
    pytest.mark.django_db(transaction=True),
]

QUORUM = {"x-queue-type": "quorum"}
# RabbitMQ 4 drops a message at its 21st return.
PAST_THE_LIMIT = 23


@pytest.fixture(scope="module")
def server():
    with RabbitMQ4(default_queue_type="quorum") as server:
        yield server


@pytest.fixture(params=["3", "4"])
def url(request, server):
    return server.url if request.param == "4" else RABBITMQ_URL


def first_batch(queue):
    """What a new reader gets before it ends without an acknowledgement. Nothing while it has to stand by."""
    with reader_of(queue) as reader, suppress(TransportUnavailable):
        return reader.receive(100, 1)


def test_a_read_only_database_spends_none_of_a_messages_deliveries(enter, server, configure):
    queue = enter(RabbitQueue(server.url, arguments=QUORUM))
    configure(SOURCES={"till": queue.source(JOBS)})
    queue.put(*map(event, range(100)))
    with default_database(OPTIONS=read_only()):
        for _ in range(PAST_THE_LIMIT):
            with pytest.raises(CommandError, match='The database "default" is down'):
                run("outbox_consume", "till", "--once")
    assert "Stored 100," in run("outbox_consume", "till", "--once")


def test_a_queue_that_the_reader_declared_outlasts_readers_that_die(enter, server):
    queue = enter(RabbitQueue(server.url, declared=False))
    with reader_of(queue, exchange=queue.name) as reader:
        reader.receive(1, 0)
    queue.put(b"1")
    for _ in range(PAST_THE_LIMIT):
        assert [message.body for message in wait_until(lambda: first_batch(queue), 10)] == [b"1"]


def test_of_readers_that_start_together_one_reads_and_another_takes_over_in_order(enter, url):
    # On RabbitMQ 4 the readers declare the queue.
    queue = enter(RabbitQueue(url, declared=url == RABBITMQ_URL, arguments=QUORUM))
    start = threading.Barrier(4)

    def reads(reader):
        start.wait()
        with suppress(TransportUnavailable):
            return reader.receive(100, 0) == []
        return False

    with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        readers = [stack.enter_context(reader_of(queue, exchange=queue.name)) for _ in range(4)]
        assert sum(threads.map(reads, readers)) == 1
        queue.put(*map(event, range(20)))
    stored = []
    wait_until(lambda: not queue.counts().consumer_count)
    reader = enter(reader_of(queue))
    wait_until(lambda: stored.extend(each.body for each in reader.receive(100, 0.1)) or len(stored) >= 20)
    assert numbers(stored) == list(range(20))


def test_a_reader_stands_by_for_another_programs_consumer_of_a_quorum_queue(enter, url):
    queue = enter(RabbitQueue(url, arguments=QUORUM))
    enter(queue.channel()).basic_consume(queue.name)
    with pytest.raises(TransportUnavailable, match="stands by"):
        enter(reader_of(queue)).receive(10, 0)


def test_a_user_who_may_only_read_the_queue_reads_it(enter, server):
    queue = enter(RabbitQueue(server.url))
    server.control("add_user", "shop", "hunter2")
    server.control("set_permissions", "shop", "^$", "^$", f"^{queue.name}$")
    queue.put(b"1")
    reader = enter(reader_of(queue, secret_url=server.url.replace("guest:guest", "shop:hunter2")))
    assert wait_until(lambda: reader.receive(10, 0.1))[0].body == b"1"


@pytest.mark.parametrize("once", [["--once"], []])
def test_a_stream_is_refused_by_name(enter, url, configure, once):
    queue = enter(RabbitQueue(url, arguments={"x-queue-type": "stream"}))
    configure(SOURCES={"till": queue.source(JOBS)})
    with pytest.raises(CommandError, match=f'The queue "{queue.name}" is a stream'):
        run("outbox_consume", "till", *once)


@pytest.mark.parametrize("arguments", [None, {"x-queue-type": "classic"}])
def test_a_queue_that_version_0_1_declared_keeps_working(enter, url, configure, arguments):
    # Version 0.1 gave no arguments, so its queues have the type that was the default then.
    queue = enter(RabbitQueue(url, arguments=arguments))
    queue.put(event(1))
    enter(transport_to(queue, queue=queue.name)).send(make_envelope(2, name="job"))
    configure(SOURCES={"till": queue.source(JOBS, exchange=queue.name)})
    run("outbox_consume", "till", "--once")
    assert (rows.filter(destination="local").count(), queue.take()) == (2, [])
