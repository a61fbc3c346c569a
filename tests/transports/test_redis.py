import random
import re

import pytest

from dirthara_messaging.exceptions import MessageRefused, TransportUnavailable
from dirthara_messaging.testing.conformance import deliver, make_envelope

from .helpers import numbers, reader_of, transport_to
from .servers import Redis
from .streams import RedisStream

pytestmark = pytest.mark.service("redis")


@pytest.fixture
def stream(enter):
    return enter(RedisStream())


@pytest.fixture
def private(enter):
    return enter(RedisStream(enter(Redis(proto_max_bulk_len="1mb")).url))


def bodies(reader, limit=100):
    return [message.body for message in reader.receive(limit, 0.01)]


def test_nothing_is_trimmed_unless_asked(enter, stream):
    deliver(enter(transport_to(stream)), [make_envelope(number) for number in range(2000)])
    assert stream.client.xlen(stream.name) == 2000
    deliver(enter(transport_to(stream, max_length="500")), [make_envelope()])
    assert 500 <= stream.client.xlen(stream.name) < 1000


def test_one_keys_rows_go_in_one_exchange(enter, private):
    deliver(enter(transport_to(private)), [make_envelope(number, key="hot") for number in range(300)])
    assert private.client.info("commandstats")["cmdstat_exec"]["calls"] == 1
    assert numbers(private.take()) == list(range(300))


def test_full_memory_is_an_outage_that_takes_no_part_of_a_batch(enter, private):
    transport, batch = enter(transport_to(private)), [make_envelope(number, key="k") for number in range(2000)]
    private.client.config_set("maxmemory", private.client.info("memory")["used_memory"] + 200_000)
    outcomes = transport.send_batch(batch)
    assert {type(outcome) for outcome in outcomes} == {TransportUnavailable}
    assert "maxmemory" in str(outcomes[0])
    private.client.config_set("maxmemory", 0)
    assert private.take() == []
    assert len(deliver(transport, batch).delivered) == 2000


def test_a_key_of_another_type_is_an_outage(enter, stream):
    stream.client.set(stream.name, "text")
    with pytest.raises(TransportUnavailable, match="WRONGTYPE"):
        enter(transport_to(stream)).send(make_envelope())


def test_a_value_that_redis_hangs_up_on_is_no_outage(enter, private):
    transport = enter(transport_to(private))
    sent = [make_envelope(0), make_envelope(payload=b'"%s"' % (b"x" * 5_000_000)), make_envelope(2)]
    batch = deliver(transport, sent)
    assert (batch.delivered, batch.outages, type(batch.errors[1])) == ([0], {}, MessageRefused)
    transport.send(sent[2])
    assert numbers(private.take()) == [0, 2]


def test_a_connection_that_the_server_closed_is_no_outage(enter, private):
    transport = enter(transport_to(private))
    transport.send(make_envelope(0))
    assert private.client.client_kill_filter(_type="normal", skipme=True) == 1
    transport.send(make_envelope(1))
    assert numbers(private.take()) == [0, 1]


def test_a_stream_that_is_deleted_and_written_again_skips_nothing(enter, stream):
    reader = enter(reader_of(stream))
    stream.put(b"1")
    assert bodies(reader) == [b"1"]
    stream.client.delete(stream.name)
    stream.put(b"2", b"3")
    reader.acknowledge()
    assert bodies(reader) == [b"2", b"3"]


def test_a_dead_consumers_entries_come_first_and_a_trimmed_one_is_logged(enter, stream, caplog):
    stream.put(b"1", b"2", b"3", b"4")
    stream.client.xgroup_create(stream.name, "tests", "0")
    ((_, taken),) = stream.client.xreadgroup("tests", "dead", {stream.name: ">"}, count=3)
    stream.client.xtrim(stream.name, maxlen=3, approximate=False)
    reader = enter(reader_of(stream))
    for expected in ([b"2", b"3"], [b"4"]):
        assert bodies(reader) == expected
        reader.acknowledge()
    assert taken[0][0].decode() in caplog.text
    assert stream.client.xpending(stream.name, "tests")["pending"] == 0


def test_a_reader_never_passes_what_another_has_not_acknowledged(enter, stream):
    first, second = enter(reader_of(stream)), enter(reader_of(stream))
    assert bodies(second) == []
    stream.put(b"1", b"2", b"3", b"4")
    assert bodies(first, 2) == [b"1", b"2"]
    for expected in ([b"1", b"2", b"3"], [b"4"]):
        assert bodies(second, 3) == expected
        second.acknowledge()


def test_a_batch_from_a_deleted_stream_acknowledges_nothing_in_the_new_one(enter, stream):
    reader = enter(reader_of(stream))
    stream.client.xadd(stream.name, {"event": b"old"}, id="1-1")
    assert bodies(reader) == [b"old"]
    stream.client.delete(stream.name)
    stream.client.xadd(stream.name, {"event": b"new"}, id="1-1")
    assert bodies(reader) == []
    reader.acknowledge()
    assert bodies(reader) == [b"new"]
    assert stream.client.xpending(stream.name, "tests")["pending"] == 1


@pytest.mark.parametrize("seed", range(10))
def test_readers_that_read_ahead_and_die_among_strangers_store_in_order(enter, stream, seed):
    chance, written, stored = random.Random(seed), [b"%d" % number for number in range(150)], {}
    stream.put(*written)
    stream.client.xgroup_create(stream.name, "tests", "0")
    readers = [(enter(reader_of(stream)), []) for _ in range(3)]
    while len(stored) < len(written):
        place, action = chance.randrange(3), chance.random()
        reader, batches = readers[place]
        if action < 0.05:
            readers[place] = (enter(reader_of(stream)), [])
        elif action < 0.2:
            stream.client.xreadgroup("tests", "stranger", {stream.name: ">"}, count=chance.randint(1, 4))
        elif len(batches) == 2 or (batches and action < 0.4):
            stored.update(dict.fromkeys(batches.pop(0)))
            reader.acknowledge()
        elif batch := bodies(reader, chance.randint(1, 4)):
            batches.append(batch)
    assert list(stored) == written


def test_the_other_fields_of_an_entry_are_its_headers(enter, stream):
    entry_id = stream.client.xadd(stream.name, {"payload": b"{}", "ce_id": "1", b"\xff": b"\xfe"})
    (message,) = enter(reader_of(stream, field="payload")).receive(10, 0.01)
    assert (message.body, message.position) == (b"{}", entry_id.decode())
    assert message.headers == {"ce_id": "1", "\\xff": "\\xfe"}


def missed(caplog):
    return [int(count) for count in re.findall(r"ERROR .* missed (\d+) entries", caplog.text)]


@pytest.mark.parametrize("seed", range(10))
def test_each_entry_is_read_or_is_counted_once_as_missed(enter, stream, caplog, seed):
    chance, written, read = random.Random(seed), 0, 0
    reader = enter(reader_of(stream))
    assert bodies(reader) == []
    for action in [*chance.choices(["write", "trim", "read", "restart"], [3, 2, 3, 1], k=80), "write", "read all"]:
        if action == "write":
            stream.put(*[b""] * (count := chance.randint(1, 9)))
            written += count
        elif action == "trim":
            stream.client.xtrim(stream.name, maxlen=chance.randint(0, 8), approximate=False)
        elif action == "restart":
            reader = enter(reader_of(stream))
        elif batch := bodies(reader, chance.randint(1, 6) if action == "read" else 1000):
            read += len(batch)
            reader.acknowledge()
    assert sum(missed(caplog)) == written - read > 0


def test_what_was_trimmed_before_the_group_began_or_deleted_after_reading_is_not_missed(enter, stream, caplog):
    stream.put(b"1", b"2", b"3", b"4")
    stream.client.xtrim(stream.name, maxlen=2, approximate=False)
    reader = enter(reader_of(stream))
    batch = reader.receive(10, 0)
    reader.acknowledge()
    stream.client.xdel(stream.name, *(message.position for message in batch))
    stream.put(b"5")
    assert (len(batch), bodies(reader), missed(caplog)) == (2, [b"5"], [])
