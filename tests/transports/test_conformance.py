"""The importable suite, on every built-in transport and reader."""

import io
import unittest
from unittest import TestCase

import pytest

from dirthara_messaging.testing.conformance import ReaderConformance, TransportConformance, make_envelope
from dirthara_messaging.transports import Received, Transport, from_cloudevent, to_cloudevent
from dirthara_messaging.transports.kafka import KafkaReader, KafkaTransport
from dirthara_messaging.transports.rabbitmq import RabbitMQReader, RabbitMQTransport
from dirthara_messaging.transports.redis import RedisReader, RedisTransport
from dirthara_messaging.transports.webhook import WebhookTransport

from .helpers import SIGNING_SECRET
from .servers import Endpoint, KafkaMock
from .streams import KafkaTopic, RabbitQueue, RedisStream


class BuiltInConformance(TransportConformance):
    def test_the_tenant_arrives_and_no_header_stands_in_for_it(self):
        transport, tenants = self._transport(), ["Åsa\n", "acme", None]
        for tenant in tenants:
            transport.send(make_envelope(key="k", tenant=tenant, headers={"tenant": "forged"}))
        assert [event.tenant for event in self._arrivals(3)] == tenants


class BrokerConformance(BuiltInConformance, ReaderConformance):
    def make_transport(self):
        return self.transport_class(**self.stream.out)

    def make_reader(self):
        return self.reader_class(**self.stream.into)

    def make_transport_to(self, port, secret):
        return self.transport_class(**self.stream.out | self.address(port, secret))

    def make_reader_of(self, port, secret):
        return self.reader_class(**self.stream.into | self.address(port, secret), timeout=0.3)

    def take_arrivals(self):
        return [from_cloudevent(Received(body)) for body in self.stream.take()]

    def put(self, bodies):
        self.stream.put(*bodies)


@pytest.mark.service("redis")
class TestRedis(BrokerConformance, TestCase):
    transport_class, reader_class = RedisTransport, RedisReader

    def setUp(self):
        self.stream = self.enterContext(RedisStream())

    def address(self, port, secret):
        return {"secret_url": f"redis://:{secret}@127.0.0.1:{port}/0"}


@pytest.mark.service("rabbitmq")
class TestRabbitMQ(BrokerConformance, TestCase):
    transport_class, reader_class = RabbitMQTransport, RabbitMQReader

    def setUp(self):
        self.stream = self.enterContext(RabbitQueue())

    def address(self, port, secret):
        return {"secret_url": f"amqp://shop:{secret}@127.0.0.1:{port}/"}

    def make_refused(self):
        return make_envelope(name="é" * 150)


@pytest.mark.service("kafka")
class TestKafka(BrokerConformance, TestCase):
    transport_class, reader_class = KafkaTransport, KafkaReader

    def setUp(self):
        self.stream = self.enterContext(KafkaTopic(self.enterContext(KafkaMock()).address))

    def address(self, port, secret):
        login = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN", "sasl.username": "shop"}
        return {"config": {"bootstrap.servers": f"127.0.0.1:{port}", "sasl.password": secret} | login}

    def make_refused(self):
        return make_envelope(payload=b'"%s"' % (b"x" * 1_100_000))


class TestWebhook(BuiltInConformance, TestCase):
    def setUp(self):
        self.endpoint = self.enterContext(Endpoint())
        self.endpoint.respond = lambda request: request.answer(400 if b"Unwanted" in request.body else 200)

    def make_transport(self):
        return WebhookTransport(url=self.endpoint.url, secret=SIGNING_SECRET)

    def make_transport_to(self, port, secret):
        url = f"http://shop:{secret}@127.0.0.1:{port}/{secret}?token={secret}"
        return WebhookTransport(secret_url=url, secret=SIGNING_SECRET)

    def take_arrivals(self):
        bodies, self.endpoint.accepted = self.endpoint.accepted, []
        return [from_cloudevent(Received(body)) for body in bodies]

    def make_refused(self):
        return make_envelope(name="Unwanted")


def test_the_suite_fails_a_transport_that_reorders_and_hides_errors():
    arrived = []

    class Careless(Transport):
        stops_at_first_failure = True

        def send(self, envelope):
            self.send_batch([envelope])

        def send_batch(self, envelopes):
            arrived.extend(each for each in reversed(envelopes) if each.payload != b"not JSON")
            return [None] * len(envelopes)

    class Case(TransportConformance, TestCase):
        setUp = arrived.clear

        def make_transport(self):
            return Careless()

        def make_transport_to(self, port, secret):
            return Careless()

        def take_arrivals(self):
            return [from_cloudevent(Received(to_cloudevent(each))) for each in arrived]

    result = unittest.TextTestRunner(io.StringIO()).run(unittest.defaultTestLoader.loadTestsFromTestCase(Case))
    assert {case.id().rpartition(".")[2] for case, _ in result.failures} == {
        "test_a_batch_arrives_in_order_per_key",
        "test_a_refused_envelope_is_no_outage_and_spoils_no_other",
        "test_nothing_passes_a_refused_envelope_of_its_key",
        "test_no_connection_is_an_outage",
        "test_silence_is_an_outage_within_the_send_timeout",
    }
