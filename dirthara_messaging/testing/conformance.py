"""The tests that every transport and reader must pass. Mix one into a unittest.TestCase and fill in its hooks."""

# unittest's assertions, so that it runs under Django's test runner as well as under pytest.
# ruff: noqa: PT009, PT027

import json
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from ..conf import DestinationSettings, Policy
from ..destinations.batch import Batch
from ..destinations.remote import RemoteDestination, send_remotely
from ..envelope import Envelope, new_message_id
from ..exceptions import TransportUnavailable
from ..text import full_traceback
from ..transports import CloudEvent, Reader, Received, Transport, to_cloudevent

if TYPE_CHECKING:
    from unittest import TestCase as _Base
else:
    _Base = object

_T = TypeVar("_T")

# Given to the hooks for use as a password or token. It must come back in no error.
SECRET = "c0nf0rmance-s3cret"
_READ_AHEAD_RULE = "receive() must go on after the last batch, and acknowledge() must cover only the oldest."


def make_envelope(number: int = 0, **fields: Any) -> Envelope:
    defaults: dict[str, Any] = {
        "id": new_message_id(),
        "source": "conformance",
        "name": "conformance.Sample",
        "version": 1,
        "key": None,
        "payload": json.dumps({"number": number}).encode(),
        "headers": {},
        "created_at": datetime.now(UTC),
    }
    return Envelope(**defaults | fields)


@dataclass
class _Claim:
    envelopes: Sequence[Envelope]


def deliver(transport: Transport, envelopes: Sequence[Envelope]) -> Batch:
    """Send them as the dispatcher does. The batch has the indexes that were `delivered`, `errors` and `outages`."""
    settings = DestinationSettings("conformance", Policy(), transport=type(transport))
    batch = Batch(_Claim(envelopes), RemoteDestination(None, settings))  # type: ignore[arg-type]
    send_remotely(batch, transport)
    return batch


class _Conformance(_Base):
    # How long the far side may take to show what it was sent.
    arrival_timeout: float = 30

    def _collect(self, more: Callable[[], Sequence[_T]], count: int) -> list[_T]:
        found: list[_T] = []
        deadline = time.monotonic() + self.arrival_timeout
        while len(found) < count and time.monotonic() < deadline:
            found += more()
        self.assertGreaterEqual(len(found), count)
        return found

    def _port(self, *, listening: bool) -> int:
        """A loopback port that refuses connections, or that accepts them and says nothing."""
        listener = socket.socket()
        self.addCleanup(listener.close)
        listener.bind(("127.0.0.1", 0))
        if listening:
            listener.listen()
        return int(listener.getsockname()[1])


class TransportConformance(_Conformance):
    def make_transport(self) -> Transport:
        """A transport to a far side that is new for this test."""
        raise NotImplementedError

    def make_transport_to(self, port: int, secret: str) -> Transport:
        """One to this port of 127.0.0.1, with `secret` wherever the transport takes a credential."""
        raise NotImplementedError

    def take_arrivals(self) -> Sequence[CloudEvent]:
        """What reached the far side since the last call, in order. It may wait a moment."""
        raise NotImplementedError

    def make_refused(self) -> Envelope:
        """An envelope that cannot be delivered while others can. The default suits to_cloudevent()."""
        return make_envelope(payload=b"not JSON")

    def _transport(self, transport: Transport | None = None) -> Transport:
        transport = transport or self.make_transport()
        self.addCleanup(transport.close)
        return transport

    def _arrivals(self, count: int) -> list[CloudEvent]:
        """First arrivals: a repeat is allowed."""
        first: dict[str, CloudEvent] = {}
        return self._collect(
            lambda: [each for each in self.take_arrivals() if first.setdefault(each.id, each) is each], count
        )

    def test_an_envelope_arrives_whole(self) -> None:
        headers = {"correlation_id": "c-1", "tenant": "Åsa", "X-Note": "two\r\nlines\0", "id": "mine", "empty": ""}
        payload = '{"text":"naïve 🙂\\u0000","amount":1.10,"large":9223372036854775809}'.encode()
        sent = make_envelope(version=3, key="ordre № 7", payload=payload, headers=headers)
        self._transport().send(sent)
        (event,) = self._arrivals(1)
        self.assertEqual((event.id, event.source, event.type), (sent.id, sent.source, sent.name))
        self.assertEqual((event.version, event.key), (3, sent.key))
        self.assertEqual(json.loads(event.data, parse_float=str), json.loads(payload, parse_float=str))
        self.assertEqual({name: event.headers.get(name) for name in headers}, headers)

    def test_a_payload_at_the_default_limit_arrives(self) -> None:
        text = "x" * (Policy.max_payload_bytes - len('{"text":""}'))
        self._transport().send(make_envelope(payload=f'{{"text":"{text}"}}'.encode()))
        self.assertTrue(json.loads(self._arrivals(1)[0].data) == {"text": text})

    def test_a_batch_arrives_in_order_per_key(self) -> None:
        keys = [None, "a", "b", "A", "a "]
        sent = [make_envelope(number, key=keys[number % 5]) for number in range(100)]
        self.assertCountEqual(deliver(self._transport(), sent).delivered, range(100))
        arrived = self._arrivals(100)
        self.assertCountEqual([event.id for event in arrived], [envelope.id for envelope in sent])
        for key in keys[1:]:
            self.assertEqual([e.id for e in arrived if e.key == key], [e.id for e in sent if e.key == key])

    def test_a_refused_envelope_is_no_outage_and_spoils_no_other(self) -> None:
        transport, sent = self._transport(), [make_envelope(0), self.make_refused(), make_envelope(2)]
        batch = deliver(transport, sent)
        self.assertEqual((list(batch.errors), batch.outages), ([1], {}))
        if 2 not in batch.delivered:
            self.assertEqual(deliver(transport, sent[2:]).delivered, [0])
        self.assertCountEqual([event.id for event in self._arrivals(2)], [sent[0].id, sent[2].id])

    def test_nothing_passes_a_refused_envelope_of_its_key(self) -> None:
        refused = replace(self.make_refused(), key="k")
        transport, sent = self._transport(), [make_envelope(key="k"), refused, make_envelope(key="k")]
        self.assertEqual(deliver(transport, sent).delivered, [0])
        transport.send(last := make_envelope(key="k"))
        self.assertEqual([event.id for event in self._arrivals(2)], [sent[0].id, last.id])

    def test_no_connection_is_an_outage(self) -> None:
        self._expect_outage(self._port(listening=False))

    def test_silence_is_an_outage_within_the_send_timeout(self) -> None:
        self._expect_outage(self._port(listening=True))

    def _expect_outage(self, port: int) -> None:
        transport = self._transport(self.make_transport_to(port, SECRET))
        transport.send_timeout = 2
        started = time.monotonic()
        batch = deliver(transport, [make_envelope(0), make_envelope(1)])
        self.assertLess(time.monotonic() - started, transport.send_timeout)
        self.assertEqual((batch.delivered, batch.errors), ([], {}))
        self.assertNotIn(SECRET, full_traceback(batch.outages[0]))

    def test_building_and_closing_connect_to_nothing(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.make_transport_to(listener.getsockname()[1], SECRET).close()
            listener.settimeout(0.1)
            self.assertRaises(TimeoutError, listener.accept)


class ReaderConformance(_Conformance):
    def make_reader(self) -> Reader:
        """A reader of a stream that is new for this test. Each call in one test gives the same stream and group."""
        raise NotImplementedError

    def make_reader_of(self, port: int, secret: str) -> Reader:
        """One for this port of 127.0.0.1, with a short time-out and `secret` as its credential."""
        raise NotImplementedError

    def put(self, bodies: Sequence[bytes]) -> None:
        """Write these to the stream, in order and under one key."""
        raise NotImplementedError

    def _reader(self, reader: Reader | None = None) -> Reader:
        reader = reader or self.make_reader()
        self.addCleanup(reader.close)
        return reader

    def _drain(self, reader: Reader) -> list[bytes]:
        """As outbox_consume --once does."""
        bodies: list[bytes] = []
        deadline = time.monotonic() + self.arrival_timeout
        while (messages := reader.receive(7, 0.05)) or not reader.is_drained():
            self.assertLess(time.monotonic(), deadline)
            self.assertLessEqual(len(messages), 7)
            bodies += [message.body for message in messages]
            if messages:
                reader.acknowledge()
        return bodies

    def test_a_new_reader_gets_everything_from_the_beginning_unchanged_and_in_order(self) -> None:
        bodies = [b"", b"\xff\x00\r\n", *(b"%d" % number for number in range(50))]
        self.put(bodies)
        self.assertEqual(self._drain(self._reader()), bodies)

    def test_the_next_reader_begins_with_what_was_not_acknowledged(self) -> None:
        bodies = [b"%d" % number for number in range(20)]
        self.put(bodies)
        first = self._reader()
        done: list[Received] = self._collect(lambda: first.receive(5, 0.1), 1)
        first.acknowledge()
        self._collect(lambda: first.receive(5, 0.1), 1)
        first.close()
        self.assertEqual(self._drain(self._reader()), bodies[len(done) :])

    def test_reading_ahead_acknowledges_no_more_than_the_oldest_batch(self) -> None:
        bodies = [b"%d" % number for number in range(20)]
        self.put(bodies)
        done = 0
        # The second reader finds what the first left, and must read ahead through that too.
        for _ in range(2):
            reader = self._reader()
            batches: list[list[Received]] = []
            for _ in range(2 if reader.reads_ahead else 1):
                batches.append(self._collect(partial(reader.receive, 4, 0.1), 1))
            received = [message.body for batch in batches for message in batch]
            self.assertEqual(received, bodies[done : done + len(received)], _READ_AHEAD_RULE)
            reader.acknowledge()
            reader.close()
            done += len(batches[0])
        self.assertEqual(self._drain(self._reader()), bodies[done:], _READ_AHEAD_RULE)

    def test_what_a_transport_writes_is_parsed(self) -> None:
        sent = make_envelope(key="k", version=2)
        self.put([to_cloudevent(sent)])
        reader = self._reader()
        event = reader.parse(self._collect(lambda: reader.receive(5, 0.1), 1)[0])
        self.assertEqual((event.id, event.type, event.key, event.version), (sent.id, sent.name, "k", 2))

    def test_no_connection_and_silence_are_outages(self) -> None:
        for listening in (False, True):
            reader = self._reader(self.make_reader_of(self._port(listening=listening), SECRET))
            with self.assertRaises(TransportUnavailable) as caught:
                reader.receive(1, 0.1)
            self.assertNotIn(SECRET, full_traceback(caught.exception))
