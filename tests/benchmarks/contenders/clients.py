"""Each broker's own client with no outbox: pipelined, acknowledged, and as durable as our transport asks to be.

An instance serves one stream, queue or topic. `destination` and `source` are our settings for the same one.
"""

import secrets
from contextlib import contextmanager

import confluent_kafka
import pika
import redis
import urllib3

from ..harness.arrivals import BenchmarkError

BATCH = 500
GROUP = "benchmark"


class _Client:
    def __init__(self, stream):
        self.name, self.transport = stream.name, stream.transport
        self.address = stream.out.get("secret_url")
        self.destination, self.source = stream.destination(), stream.source({})


class RedisClient(_Client):
    def describe(self):
        with redis.Redis.from_url(self.address) as client:
            return f"{client.info()['redis_version']}, append-only file {client.info()['aof_enabled']}"

    def write(self, bodies, flow):
        with redis.Redis.from_url(self.address) as client:
            for start in range(0, len(bodies), BATCH):
                pipeline = client.pipeline(transaction=False)
                for body in bodies[start : start + BATCH]:
                    pipeline.xadd(self.name, {"event": body})
                flow.mark(start + len(pipeline.execute()))

    def read(self, flow):
        bodies = []
        with redis.Redis.from_url(self.address, protocol=2) as client:
            client.xgroup_create(self.name, GROUP, "0")
            while reply := client.xreadgroup(GROUP, GROUP, {self.name: ">"}, count=BATCH):
                entries = reply[0][1]
                bodies += [fields[b"event"] for _, fields in entries]
                client.xack(self.name, GROUP, *(entry_id for entry_id, _ in entries))
                flow.mark(len(bodies))
        return bodies


class RabbitClient(_Client):
    @contextmanager
    def _channel(self):
        with pika.BlockingConnection(pika.URLParameters(self.address)) as connection:
            yield connection.channel()

    def describe(self):
        with self._channel() as channel:
            return f"{channel.connection._impl.server_properties['version']}, a durable classic queue"

    def write(self, bodies, flow):
        """With up to two batches unconfirmed, so that it never stands still for a confirm."""
        persistent, sent, unconfirmed = pika.BasicProperties(delivery_mode=2), 0, set()

        def send_more(channel):
            nonlocal sent
            for body in bodies[sent : sent + 2 * BATCH - len(unconfirmed)]:
                channel.basic_publish(self.name, "order", body, persistent, mandatory=True)
                unconfirmed.add(sent := sent + 1)
            if not unconfirmed:
                connection.close()

        def on_channel(channel):
            def on_confirm(frame):
                tag = frame.method.delivery_tag
                unconfirmed.difference_update(range(min(unconfirmed), tag + 1) if frame.method.multiple else [tag])
                flow.mark(sent - len(unconfirmed))
                send_more(channel)

            channel.confirm_delivery(on_confirm, callback=lambda _: send_more(channel))

        connection = pika.SelectConnection(
            pika.URLParameters(self.address),
            on_open_callback=lambda _: connection.channel(on_open_callback=on_channel),
            on_close_callback=lambda *_: connection.ioloop.stop(),
        )
        connection.ioloop.start()

    def read(self, flow):
        bodies = []
        with self._channel() as channel:
            waiting = channel.queue_declare(self.name, passive=True).method.message_count

            def on_message(channel, method, properties, body):
                bodies.append(body)
                if len(bodies) % BATCH == 0 or len(bodies) == waiting:
                    channel.basic_ack(method.delivery_tag, multiple=True)
                    flow.mark(len(bodies))

            channel.basic_qos(prefetch_count=2 * BATCH)
            channel.basic_consume(self.name, on_message)
            while len(bodies) < waiting:
                channel.connection.process_data_events(1)
        return bodies


class KafkaClient(_Client):
    def __init__(self, stream):
        super().__init__(stream)
        # The mock keeps only about 5 MB a partition, so both producers spread their records evenly over its four.
        self._config = stream.config | {"sticky.partitioning.linger.ms": 0}
        self.destination = stream.destination(config=self._config)
        self._consumer_config = stream.into["config"]

    def describe(self):
        return f"the mock cluster of librdkafka {confluent_kafka.libversion()[0]}, in memory: not a real broker"

    def write(self, bodies, flow):
        producer, errors = confluent_kafka.Producer(self._config | {"enable.idempotence": True, "acks": "all"}), []
        for index, body in enumerate(bodies):
            producer.produce(self.name, body, on_delivery=lambda error, _: errors.append(error))
            if index == 0:
                # A new producer may wait half a second for its id.
                producer.flush(60)
                flow.mark(1)
        if producer.flush(60) or any(errors):
            raise BenchmarkError("Kafka's client could not write every record.")
        flow.mark(len(bodies))

    def read(self, flow):
        options = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = confluent_kafka.Consumer(self._consumer_config | options | {"group.id": self.name})
        unfinished, bodies = set(consumer.list_topics(self.name, 10).topics[self.name].partitions), []
        consumer.subscribe([self.name])
        while unfinished:
            records = consumer.consume(BATCH, 0.005)
            unfinished -= {record.partition() for record in records if record.error()}
            if values := [record.value() for record in records if not record.error()]:
                bodies += values
                consumer.commit(asynchronous=True)
                flow.mark(len(bodies))
        consumer.close()
        return bodies


class WebhookClient:
    transport = "webhook"

    def __init__(self, address):
        self.address = address
        options = {"url": address, "secret": f"whsec_{secrets.token_hex(16)}"}
        self.destination = {"TRANSPORT": self.transport, "OPTIONS": options}

    def describe(self):
        return "Python's http.server on loopback, one request at a time"

    def write(self, bodies, flow):
        with urllib3.connection_from_url(self.address) as pool:
            for total, body in enumerate(bodies, 1):
                pool.urlopen("POST", "/", body, retries=False)
                flow.mark(total)
