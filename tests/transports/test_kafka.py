import pytest
from confluent_kafka import KafkaError

from dirthara_messaging.exceptions import MessageRefused, PermanentFailure, TransportUnavailable
from dirthara_messaging.testing.conformance import deliver, make_envelope

from ..support.waiting import wait_until
from .helpers import numbers, reader_of, transport_to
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


def test_a_header_name_that_is_not_text_does_not_block_the_partition(enter, cluster, topic):
    reader = enter(reader_of(topic))
    # Records that go first let Python specialise the reader's code, which changes how the client's error shows.
    topic.put(*[b""] * 200)
    wait_until(lambda: reader.receive(500, 0.1))
    cluster.put_with_header_name(topic.name, b"body", b"\xff")
    (message,) = wait_until(lambda: [each for each in reader.receive(500, 0.1) if each.body])
    assert (message.body, message.headers) == (b"body", {})
