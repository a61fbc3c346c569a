import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import KafkaError

from dirthara_messaging.exceptions import MessageRefused, PermanentFailure, TransportUnavailable
from dirthara_messaging.testing.conformance import deliver, make_envelope

from ..support.outbox import rows
from ..support.waiting import wait_until
from .helpers import JOBS, event, numbers, reader_of, run, transport_to
from .servers import KafkaMock
from .streams import KafkaTopic

pytestmark = pytest.mark.service("kafka")


@pytest.fixture
def cluster(enter):
    return enter(KafkaMock())


@pytest.fixture
def topic(enter, cluster):
    return enter(KafkaTopic(cluster.address))


def arrivals(topic, count):
    wait_until(lambda: topic.take() is not None and len(topic.records) >= count)
    return sorted(numbers(record.value() for record in topic.records))


def test_a_key_gets_the_partition_that_the_java_client_gives_it(enter, topic):
    # Hashes from the tests of Kafka's own Utils.murmur2. The mock's topics have four partitions.
    hashes = {"21": -973932308, "foobar": -790332482, "a-little-bit-long-string": -985981536, "abc": 479470107}
    deliver(enter(transport_to(topic)), [make_envelope(key=key) for key in hashes])
    arrivals(topic, 4)
    found = {record.key().decode(): record.partition() for record in topic.records}
    assert found == {key: (value & 0x7FFFFFFF) % 4 for key, value in hashes.items()}
    assert topic.records[0].headers() == [("content-type", b"application/cloudevents+json")]


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        (KafkaError.MSG_SIZE_TOO_LARGE, PermanentFailure),
        (KafkaError.INVALID_RECORD, MessageRefused),
        (KafkaError.TOPIC_AUTHORIZATION_FAILED, TransportUnavailable),
    ],
)
def test_a_record_that_is_refused_does_not_count_although_flush_returns(enter, cluster, topic, code, outcome):
    transport = enter(transport_to(topic))
    cluster.refuse_next_writes(code)
    with pytest.raises(outcome):
        transport.send(make_envelope(0))
    transport.send(make_envelope(1))
    assert arrivals(topic, 1) == [1]


def test_records_that_were_refused_for_their_company_go_again(enter, cluster, topic):
    transport = enter(transport_to(topic))
    cluster.refuse_next_writes(KafkaError.INVALID_RECORD)
    batch = deliver(transport, [make_envelope(number) for number in range(20)])
    assert len(batch.delivered) == 20
    assert arrivals(topic, 20) == list(range(20))


def test_a_batch_larger_than_the_clients_queue_is_delivered(enter, topic):
    transport = enter(transport_to(topic, config=topic.config | {"queue.buffering.max.messages": 10}))
    assert len(deliver(transport, [make_envelope(number) for number in range(50)]).delivered) == 50


def test_what_timed_out_in_an_outage_is_not_sent_behind_our_back(enter, cluster, topic):
    transport = enter(transport_to(topic, timeout=0.5))
    cluster.crash()
    with pytest.raises(TransportUnavailable, match="refused"):
        transport.send(make_envelope(0, key="k"))
    cluster.start()
    wait_until(lambda: deliver(transport, [make_envelope(1, key="k")]).delivered)
    assert set(arrivals(topic, 1)) == {1}


def test_a_header_name_that_is_not_text_does_not_block_the_partition(enter, cluster, topic, caplog):
    reader = enter(reader_of(topic))
    # Records that go first let Python specialise the reader's code, which changes how the client's error shows.
    topic.put(*[b""] * 200)
    wait_until(lambda: reader.receive(500, 0.1))
    cluster.put_with_header_name(topic.name, b"body", b"\xff")
    (message,) = wait_until(lambda: [each for each in reader.receive(500, 0.1) if each.body])
    assert (message.body, message.headers) == (b"body", {})
    assert f"The record {message.position} " in caplog.text


def read_to_the_end(reader):
    messages = []

    def read():
        if batch := reader.receive(500, 0.05):
            messages.extend(batch)
            reader.acknowledge()
        return not batch and reader.is_drained()

    wait_until(read)
    return messages


@pytest.mark.parametrize("read_before", [0, 3])
def test_records_that_retention_deleted_unread_are_counted_in_an_error(topic, caplog, read_before):
    topic.put(*[b""] * read_before)
    with reader_of(topic) as reader:
        assert len(read_to_the_end(reader)) == read_before
    # The mock keeps 5 MB of each partition.
    topic.put(*[bytes(900_000)] * 12)
    with reader_of(topic) as reader:
        left = len(read_to_the_end(reader))
    assert re.findall(r"ERROR .* missed (\d+) records", caplog.text) == [str(12 - left)]


def test_a_new_group_has_missed_nothing(enter, topic, caplog):
    topic.put(*[bytes(900_000)] * 12)
    assert 0 < len(read_to_the_end(enter(reader_of(topic)))) < 12
    assert "missed" not in caplog.text


def test_a_tombstone_is_ignored_but_an_empty_record_is_malformed(topic, configure, transactional_db):
    configure(SOURCES={"till": topic.source(JOBS)})
    topic.put(None, b"", event(1), key="k")
    assert "Stored 1, repeated 0, ignored 1, malformed 1." in run("outbox_consume", "till", "--once")
    assert rows.delivered().get().name == "(tombstone)"


@pytest.mark.parametrize("client", [transport_to, reader_of])
def test_a_mistyped_topic_is_an_outage_and_is_not_created(enter, topic, client):
    mistyped = enter(client(topic, topic="ordres"))
    with pytest.raises(TransportUnavailable, match=r"UNKNOWN_TOPIC.*ordres"):
        mistyped.send(make_envelope()) if client is transport_to else mistyped.receive(1, 0)
    assert "ordres" not in topic.names_in_cluster()


def test_a_reader_with_an_oauth_callback_connects(enter, topic):
    # The mock has no SASL. The client opens no connection until it has a token, so a connection is the proof.
    listener = enter(socket.create_server(("127.0.0.1", 0)))
    config = {
        "bootstrap.servers": f"127.0.0.1:{listener.getsockname()[1]}",
        "security.protocol": "sasl_plaintext",
        "sasl.mechanism": "OAUTHBEARER",
        "oauth_cb": lambda _: ("token", time.time() + 600),
    }
    with pytest.raises(TransportUnavailable):
        enter(reader_of(topic, config=config, timeout=1)).receive(1, 0)
    listener.settimeout(1)
    assert enter(listener.accept()[0]).recv(100)


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("protocol", ["range", "cooperative-sticky", "consumer"])
def test_once_ends_when_other_consumers_have_every_partition(enter, cluster, configure, transactional_db, protocol):
    topic = enter(KafkaTopic(cluster.address))
    cluster.create_topic(name := "single", partitions=1)
    topic.into["topic"] = name
    if protocol == "consumer":
        config = topic.config | {"group.protocol": protocol}
    else:
        config = topic.into["config"] | {"partition.assignment.strategy": protocol}
    configure(SOURCES={"till": topic.source(JOBS, config=config, timeout=1)})
    other = enter(reader_of(topic, config=config))
    read_to_the_end(other)
    with ThreadPoolExecutor() as threads:
        once = threads.submit(run, "outbox_consume", "till", "--once")
        wait_until(lambda: other.receive(1, 0.05) or once.done())
    assert "Stored 0," in once.result()


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_a_reader_closes_while_its_broker_is_down_and_a_commit_is_under_way(cluster, topic):
    topic.put(b"1")
    with reader_of(topic) as reader:
        wait_until(lambda: reader.receive(1, 0.1))
        cluster.crash()
        reader.acknowledge()
        began = time.monotonic()
    assert time.monotonic() - began < 10
