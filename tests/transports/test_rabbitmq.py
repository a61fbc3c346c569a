import base64
import time
import tracemalloc

import amqp
import pika
import pytest

from dirthara_messaging.exceptions import ConfigurationError, MessageRefused, PermanentFailure, TransportUnavailable
from dirthara_messaging.inbox import kept
from dirthara_messaging.testing.conformance import deliver, make_envelope
from dirthara_messaging.text import full_traceback

from ..support.outbox import rows
from ..support.waiting import wait_until
from .helpers import JOBS, event, numbers, reader_of, run, transport_to
from .servers import RabbitMQ
from .streams import RabbitQueue

pytestmark = pytest.mark.service("rabbitmq")


@pytest.fixture
def queue(enter):
    return enter(RabbitQueue())


@pytest.fixture
def undeclared(enter):
    return enter(RabbitQueue(declared=False))


@pytest.fixture(scope="module")
def server():
    with RabbitMQ(max_message_size=100_000) as server:
        yield server


def test_a_message_is_persistent_and_routed_by_its_name(enter, queue):
    enter(transport_to(queue)).send(envelope := make_envelope())
    enter(transport_to(queue, routing_key="fixed")).send(make_envelope())
    queue.take()
    assert [message.delivery_info["routing_key"] for message in queue.messages] == [envelope.name, "fixed"]
    assert queue.messages[0].properties == {
        "content_type": "application/cloudevents+json",
        "delivery_mode": 2,
        "message_id": envelope.id,
    }


def test_a_message_is_not_delivered_until_it_is_routed(enter, undeclared):
    undeclared.declare(routing_key="bound")
    transport = enter(transport_to(undeclared))
    sent = [make_envelope(number, name=name) for number, name in enumerate(["bound", "unbound", "bound"])]
    batch = deliver(transport, sent)
    assert (batch.delivered, batch.outages, type(batch.errors[1])) == ([0, 2], {}, MessageRefused)
    undeclared.declare(routing_key="unbound")
    transport.send(sent[1])
    assert numbers(undeclared.take()) == [0, 2, 1]


def test_a_missing_exchange_is_an_outage_and_the_channel_is_opened_again(enter, undeclared):
    transport = enter(transport_to(undeclared))
    with pytest.raises(TransportUnavailable, match="no exchange"):
        transport.send(make_envelope(0))
    undeclared.declare()
    transport.send(make_envelope(1))
    assert numbers(undeclared.take()) == [1]


@pytest.mark.parametrize("options", [{}, {"exchange": ""}])
def test_the_option_queue_declares_what_is_missing(enter, undeclared, options):
    enter(transport_to(undeclared, queue=undeclared.name, **options)).send(make_envelope(1))
    assert numbers(undeclared.take()) == [1]


def test_a_full_queue_is_an_outage_for_what_it_did_not_take(enter):
    queue = enter(RabbitQueue(arguments={"x-max-length": 2, "x-overflow": "reject-publish"}))
    batch = deliver(enter(transport_to(queue)), [make_envelope(number) for number in range(4)])
    assert (batch.delivered, list(batch.outages), batch.errors) == ([0, 1], [2, 3], {})


def test_a_wrong_password_is_an_outage_that_does_not_show_it(enter, queue, caplog):
    caplog.set_level("DEBUG")
    url = f"amqp://nobody:hunter2@{queue.url.partition('://')[2].rpartition('@')[2]}"
    with pytest.raises(TransportUnavailable, match="ACCESS_REFUSED") as caught:
        enter(transport_to(queue, secret_url=url)).send(make_envelope())
    assert "hunter2" not in full_traceback(caught.value) + caplog.text


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_the_first_send_after_idling_past_the_heartbeat_is_delivered(enter, queue):
    transport = enter(transport_to(queue, secret_url=f"{queue.url}?heartbeat=1"))
    transport.send(make_envelope(0))
    # The broker hangs up after at most three silent heartbeats.
    time.sleep(4)
    transport.send(make_envelope(1))
    assert numbers(queue.take()) == [0, 1]


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_a_message_over_the_brokers_size_limit_fails_alone(enter, server):
    queue = enter(RabbitQueue(server.url))
    sent = [make_envelope(number) for number in range(400)]
    sent[25] = make_envelope(payload=b'"%s"' % (b"x" * 200_000))
    batch = deliver(enter(transport_to(queue)), sent)
    assert (list(batch.errors), batch.outages, type(batch.errors[25])) == ([25], {}, PermanentFailure)
    assert set(numbers(queue.take())) == set(batch.delivered) == set(range(400)) - {25}


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_a_memory_alarm_is_an_outage_and_probes_pile_up_no_repeats(enter, server):
    queue = enter(RabbitQueue(server.url))
    transport = enter(transport_to(queue, timeout=3))
    server.control("set_vm_memory_high_watermark", "0")
    try:
        wait_until(lambda: deliver(transport, [make_envelope(0)]).outages)
        for _ in range(3):
            with pytest.raises(TransportUnavailable, match="short of memory"):
                transport.send(make_envelope(1))
    finally:
        server.control("set_vm_memory_high_watermark", "0.4")
    wait_until(lambda: deliver(transport, [make_envelope(2)]).delivered)
    assert set(numbers(queue.take())) == {0, 2}


def test_a_reader_declares_and_binds_its_queue(enter, undeclared):
    reader = enter(reader_of(undeclared, exchange=undeclared.name, routing_keys="a.*, b"))
    assert reader.receive(10, 0) == []
    batch = deliver(enter(transport_to(undeclared)), [make_envelope(name=name) for name in ("a.x", "c", "b")])
    assert batch.delivered == [0, 2]
    assert wait_until(lambda: reader.receive(10, 0.1))[0].headers["routing-key"] == "a.x"


@pytest.mark.parametrize("arguments", [{"x-queue-type": "quorum"}, {"x-single-active-consumer": True}])
def test_a_reader_takes_an_existing_queue_as_it_is(enter, arguments):
    queue = enter(RabbitQueue(arguments=arguments))
    queue.put(b"1")
    reader = enter(reader_of(queue, exclusive="x-queue-type" in arguments))
    assert wait_until(lambda: reader.receive(10, 0.1))[0].body == b"1"


def test_a_second_reader_stands_by(enter, queue):
    enter(reader_of(queue)).receive(10, 0)
    with pytest.raises(TransportUnavailable, match="stands by"):
        enter(reader_of(queue)).receive(10, 0)


def test_a_reader_notices_that_its_queue_is_deleted(enter, queue):
    reader = enter(reader_of(queue))
    reader.receive(10, 0)
    with queue.channel() as channel:
        channel.queue_delete(queue.name)
    with pytest.raises(TransportUnavailable, match="gone"):
        reader.receive(10, 30)


def test_another_program_can_declare_the_readers_classic_queue_with_no_arguments(enter, undeclared):
    enter(reader_of(undeclared)).receive(10, 0)
    undeclared.declare()
    assert undeclared.counts().consumer_count == 1


def test_a_message_whose_headers_pika_cannot_decode_is_kept(queue, configure, transactional_db, caplog):
    configure(SOURCES={"till": queue.source(JOBS)})
    deep = {"note": "at the bottom"}
    for _ in range(40):
        deep = {"inner": deep}
    queue.put(event(1), b"needs its headers", headers=deep)
    queue.put(event(2))
    assert "Stored 2, repeated 0, ignored 0, malformed 1." in run("outbox_consume", "till", "--once")
    message = kept.decode(rows.failed().get().payload.encode())
    assert message.body == b"needs its headers"
    assert b"at the bottom" in base64.b64decode(message.headers["amqp-properties"])
    assert [record.levelname for record in caplog.records if "nest too deeply" in record.message] == ["ERROR"] * 2
    assert queue.take() == []


def test_a_timestamp_header_in_milliseconds_is_read(enter, queue, monkeypatch):
    # No client writes this by itself: T is the type of a timestamp, which should be in seconds.
    table = b"\x04sentT" + (1_700_000_000_000).to_bytes(8)
    with queue.channel() as channel, monkeypatch.context() as patch:
        patch.setattr("amqp.serialization._write_table", lambda _, write, bits: write(len(table).to_bytes(4) + table))
        channel.basic_publish(amqp.Message(b"1", application_headers={"sent": 0}), queue.name)
    reader = enter(reader_of(queue))
    assert wait_until(lambda: reader.receive(10, 0.1))[0].headers["sent"] == "1700000000000"


def test_an_older_pika_is_refused(queue, monkeypatch):
    monkeypatch.setattr(pika, "__version__", "1.4.4")
    with pytest.raises(ConfigurationError, match="Upgrade pika"):
        reader_of(queue)


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_a_message_over_pikas_own_size_limit_is_read(enter, queue):
    queue.put(bytes(size := 65 * 2**20))
    reader = enter(reader_of(queue))
    assert len(wait_until(lambda: reader.receive(10, 0.1))[0].body) == size


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_what_the_broker_sends_ahead_is_not_held_in_memory(queue, configure, transactional_db):
    configure(SOURCES={"till": queue.source(JOBS)})
    queue.put(*(event(number, data={"number": number, "padding": "x" * 850_000}) for number in range(80)))
    tracemalloc.start()
    try:
        assert "Stored 80," in run("outbox_consume", "till", "--once")
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()
