"""A new stream, queue or topic with its settings, written and read with none of our code."""

import uuid
from contextlib import contextmanager, suppress

import amqp
import confluent_kafka
import kombu
import redis
from django.utils.encoding import force_bytes

from .servers import RABBITMQ_URL, REDIS_URL


class Stream:
    transport: str

    def __init__(self):
        self.name = f"dirthara-test-{uuid.uuid4().hex}"

    def __enter__(self):
        return self

    def destination(self, **options):
        return {"TRANSPORT": self.transport, "OPTIONS": self.out | options}

    def source(self, types, **options):
        return {"TRANSPORT": self.transport, "OPTIONS": self.into | options, "TYPES": types}


class RedisStream(Stream):
    transport = "redis"

    def __init__(self, url=REDIS_URL):
        super().__init__()
        self.client = redis.Redis.from_url(url, protocol=2)
        self.out = {"secret_url": url, "stream": self.name}
        self.into = self.out | {"group": "tests"}
        self._last = "0"

    def put(self, *bodies, headers=None):
        for body in bodies:
            self.client.xadd(self.name, {"event": body} | (headers or {}))

    def take(self):
        entries = self.client.xrange(self.name, f"({self._last}")
        self._last = entries[-1][0].decode() if entries else self._last
        return [fields[b"event"] for _, fields in entries]

    def __exit__(self, *_):
        self.client.delete(self.name)
        self.client.close()


class RabbitQueue(Stream):
    """An exchange and a queue of one name, with everything routed from the one to the other."""

    transport = "rabbitmq"

    def __init__(self, url=RABBITMQ_URL, *, declared=True, arguments=None):
        super().__init__()
        self.url = url
        self.out = {"secret_url": url, "exchange": self.name}
        self.into = {"secret_url": url, "queue": self.name}
        self.messages = []
        if declared:
            self.declare(arguments)

    @contextmanager
    def channel(self):
        # py-amqp, so that a second client reads what pika wrote.
        with kombu.Connection(self.url, transport_options={"confirm_publish": True}) as connection:
            yield connection.channel()

    def declare(self, arguments=None, routing_key="#"):
        with self.channel() as channel:
            channel.exchange_declare(self.name, "topic", durable=True, auto_delete=False)
            channel.queue_declare(self.name, durable=True, auto_delete=False, arguments=arguments)
            channel.queue_bind(self.name, self.name, routing_key)

    def put(self, *bodies, headers=None, **properties):
        with self.channel() as channel:
            for body in bodies:
                message = amqp.Message(body, application_headers=headers, **properties)
                channel.basic_publish(message, self.name, "put")

    def counts(self):
        with self.channel() as channel:
            return channel.queue_declare(self.name, passive=True)

    def take(self):
        with self.channel() as channel:
            messages = list(iter(lambda: channel.basic_get(self.name, no_ack=True), None))
        self.messages += messages
        return [force_bytes(message.body) for message in messages]

    def __exit__(self, *_):
        with self.channel() as channel:
            channel.queue_delete(self.name)
            channel.exchange_delete(self.name)


class KafkaTopic(Stream):
    transport = "kafka"

    def __init__(self, address):
        super().__init__()
        self.config = {"bootstrap.servers": address}
        self.out = {"config": self.config, "topic": self.name}
        # The mock makes a group wait out a session's length at each change of members.
        quick = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 200, "fetch.wait.max.ms": 20}
        self.into = {"config": self.config | quick, "topic": self.name, "group": self.name}
        self.records = []
        self._producer = confluent_kafka.Producer(self.config | {"log_level": 0})
        self._partitions = self._producer.list_topics(self.name, 30).topics[self.name].partitions
        self._consumer = None

    def put(self, *bodies, headers=None, key=None, partition=0):
        for body in bodies:
            self._producer.produce(self.name, body, key, partition=partition, headers=headers or {})
        assert self._producer.flush(30) == 0

    def names_in_cluster(self):
        return set(self._producer.list_topics(timeout=30).topics)

    def take(self):
        if self._consumer is None:
            self._consumer = confluent_kafka.Consumer(
                self.into["config"] | {"group.id": "take", "enable.auto.commit": False}
            )
            self._consumer.assign([confluent_kafka.TopicPartition(self.name, each, 0) for each in self._partitions])
        records = self._consumer.consume(1000, 0.1)
        self.records += records
        return [record.value() for record in records]

    def __exit__(self, *_):
        self._producer = None
        if self._consumer is not None:
            with suppress(confluent_kafka.KafkaException):
                self._consumer.close()
