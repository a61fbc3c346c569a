"""outbox_consume on each broker."""

import signal

import pytest
from cloudevents.core.bindings import kafka, rabbitmq
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from django.core.management import CommandError

from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.conformance import make_envelope

from ..support.outbox import commit, effects, rows
from ..support.servers import free_port
from ..support.waiting import wait_until
from ..testapp.messages import Parcel
from .conftest import BROKERS
from .helpers import JOBS, event, numbers, reader_of, run, transport_to

pytestmark = pytest.mark.django_db(transaction=True)


def test_each_kind_of_message_becomes_a_row_and_none_blocks_the_stream(stream, configure):
    configure(SOURCES={"till": stream.source(JOBS)})
    stream.put(event(1), b"\xff{", event(2, type="other"), event(1), event(3))
    assert "Stored 2, repeated 1, ignored 1, malformed 1." in run("outbox_consume", "till", "--once")
    drain_outbox()
    assert effects() == [1, 3]
    assert "Stored 0, repeated 0, ignored 0, malformed 0." in run("outbox_consume", "till", "--once")


def test_the_official_sdks_binary_mode_is_read(stream, configure):
    configure(SOURCES={"till": stream.source(JOBS)})
    sent = CloudEvent({"id": "1", "source": "/till", "type": "job", "partitionkey": "k"}, {"number": 5})
    if stream.transport == "kafka":
        message = kafka.to_binary(sent, JSONFormat())
        stream.put(message.value, headers=message.headers, key=message.key)
    else:
        message = rabbitmq.to_binary(sent, JSONFormat())
        stream.put(message.body, headers=message.headers)
    run("outbox_consume", "till", "--once")
    drain_outbox()
    assert (effects(), rows.get().key) == ([5], "k")


def test_the_official_sdk_reads_what_the_dispatcher_sent(stream, configure):
    configure(DESTINATIONS={"remote": stream.destination()}, SERVICE="shop")
    commit([Parcel(1)], key="k", headers={"X-Lines": "a\r\nb"})
    run("outbox_dispatch", "--once")
    (body,) = wait_until(stream.take)
    read = JSONFormat().read(None, body)
    assert (read.get_id(), read.get_source()) == (str(rows.delivered().get().message_id), "shop")
    assert (read.get_type(), read.get_data()) == ("testapp.Parcel", {"number": 1, "script": ""})


@pytest.mark.parametrize("stream", BROKERS[1:], indirect=True)
def test_the_trace_context_is_also_sent_in_the_brokers_own_headers(stream, enter):
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "shop=1"}
    enter(transport_to(stream)).send(make_envelope(headers=trace))
    reader = enter(reader_of(stream))
    assert wait_until(lambda: reader.receive(1, 0.1))[0].headers.items() >= trace.items()


@pytest.mark.only_on("sqlite")
def test_a_batch_of_large_messages_ends_at_a_few_megabytes(stream, enter):
    for number in range(16):
        # Kafka's mock keeps only 5 MB of each partition.
        place = {"partition": number % 4} if stream.transport == "kafka" else {}
        stream.put(event(number, padding="x" * 850_000), **place)
    reader, batches = enter(reader_of(stream)), []

    def has_read_all():
        if batch := reader.receive(500, 0.1):
            batches.append(numbers(message.body for message in batch))
            reader.acknowledge()
        return sum(map(len, batches)) >= 16

    wait_until(has_read_all)
    assert max(map(len, batches)) <= 5
    assert sorted(number for batch in batches for number in batch) == list(range(16))


def unreachable(stream):
    address = f"127.0.0.1:{free_port()}"
    if stream.transport == "kafka":
        return stream.source(JOBS, config={"bootstrap.servers": address}, timeout=0.3)
    scheme = stream.into["secret_url"].partition(":")[0]
    return stream.source(JOBS, secret_url=f"{scheme}://shop:hunter2@{address}")


def test_once_does_not_wait_out_an_outage(stream, configure):
    configure(SOURCES={"till": unreachable(stream)})
    with pytest.raises(CommandError, match='The source "till" is down') as caught:
        run("outbox_consume", "till", "--once")
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("state", ["idle", "down"])
def test_a_signal_stops_it_cleanly(stream, configure, spawn, tmp_path, state):
    configure(SOURCES={"till": stream.source(JOBS) if state == "idle" else unreachable(stream)})
    stream.put(event(1))
    consumer = spawn("outbox_consume", "till", "--heartbeat-file", heartbeat := tmp_path / "alive")
    wait_until(lambda: rows.exists() or "is down" in consumer.output)
    assert heartbeat.exists()
    consumer.send_signal(signal.SIGTERM if state == "idle" else signal.SIGINT)
    assert consumer.wait(15) == 0
    assert "Traceback" not in consumer.output
    assert f"Stored {int(state == 'idle')}," in consumer.output
    assert not heartbeat.exists()
