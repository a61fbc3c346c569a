"""From PostgreSQL to each broker and back, against what the two ends manage alone.

Work that passes two ends of rates a and b in turn cannot be faster than 1/(1/a + 1/b), unless they overlap.
What we send, the broker's own client reads and checks. What the client writes, we read into rows.
Connecting, joining a group and noticing the end would swamp so short a run, so from each time, ours and the client's
alike, the time of the same run with one message is taken off.
"""

import json
from contextlib import contextmanager, nullcontext
from functools import partial

from django.core.management import call_command
from django.test import override_settings

from dirthara_messaging.schema import MESSAGE_TABLE

from ...transports.servers import Endpoint, KafkaMock
from ...transports.streams import KafkaTopic, RabbitQueue, RedisStream
from ..contenders.clients import KafkaClient, RabbitClient, RedisClient, WebhookClient
from ..contenders.outbox import ORDER, ORDER_NAME, routed
from ..harness import arrivals
from ..harness.arrivals import BenchmarkError, payload
from ..harness.bench import by_measure, checked_drain
from ..harness.clock import Stopwatch

OUT, IN = "outbox_dispatch", "outbox_consume"
DRAIN, PUBLISH, WRITE, READ = "our no-op drain", "our publish_many", "the client writes", "the client reads"
BOTH = "the two ends in turn"


def _send(client):
    destinations = {"sink": client.destination}
    with override_settings(DIRTHARA_MESSAGING={"ROUTES": routed(), "DESTINATIONS": destinations}):
        return _timed_command(f"{client.transport}-out", OUT)


def _consume(client):
    sources = {"broker": client.source | {"TYPES": {ORDER_NAME: ORDER}}}
    with override_settings(DIRTHARA_MESSAGING={"ROUTES": routed("local"), "SOURCES": sources}):
        return _timed_command(f"{client.transport}-in", IN, "broker")


def _timed_command(profile, *arguments):
    call_command("check")
    with Stopwatch(profile) as watch:
        call_command(*arguments, "--once", verbosity=0)
    return watch.seconds


def _client_write(client, count):
    event = {"specversion": "1.0", "source": "benchmark", "type": ORDER_NAME, "datacontenttype": "application/json"}
    event["time"] = "2026-01-01T00:00:00.000000Z"
    events = (event | {"id": f"{number:036d}", "data": payload(number)} for number in range(count))
    bodies = [json.dumps(each, separators=(",", ":")).encode() for each in events]
    with Stopwatch() as watch:
        client.write(bodies)
    return watch.seconds


def _client_read(client, count):
    with Stopwatch() as watch:
        bodies = client.read()
    _check(bodies, count)
    return watch.seconds


def _check(bodies, count):
    arrivals.check([json.loads(body)["data"]["order_id"] for body in bodies], range(count))


@contextmanager
def _client_of(client, new_stream):
    with new_stream() as stream:
        yield client(stream)


class _Trial:
    def __init__(self, bench, new_client, endpoint=None):
        self.bench, self.new_client, self.endpoint = bench, new_client, endpoint
        self.database = bench.database()
        self.sender = bench.outbox(self.database)
        self.consumer = None if endpoint else bench.outbox(self.database, handler_seconds=0)

    def alone(self, count):
        self.database.empty()
        self.database.level()
        publish = count * self.sender.call("timed_fill", range(count))
        return {PUBLISH: publish, DRAIN: count / checked_drain(self.sender, self.database, range(count), profile=None)}

    def outward(self, count):
        self.database.empty()
        self.sender.call("fill", range(count))
        self.database.level()
        with self.new_client() as client:
            self.bench.report.environment[client.transport] = client.describe()
            seconds = {OUT: self.sender.call(_send, client)}
            if self.sender.call("unsettled"):
                raise BenchmarkError("Not every message was acknowledged.")
            if self.endpoint:
                self._check_endpoint(count)
                return seconds
            return seconds | {READ: self.sender.call(_client_read, client, count)}

    def inward(self, count):
        self.database.empty()
        self.database.level()
        with self.new_client() as client:
            seconds = {WRITE: self.sender.call(_client_write, client, count)}
            if self.endpoint:
                self._check_endpoint(count)
                return seconds
            seconds[IN] = self.consumer.call(_consume, client)
        rows = self.database.query(f"SELECT payload FROM {MESSAGE_TABLE} WHERE destination = 'local' AND phase = 0")
        arrivals.check([json.loads(stored)["order_id"] for (stored,) in rows], range(count))
        return seconds

    def _check_endpoint(self, count):
        _check(self.endpoint.accepted, count)
        self.endpoint.accepted.clear()
        self.endpoint.requests.clear()

    def _times(self, count, rounds):
        runs = {run.__name__: partial(run, count) for run in (self.alone, self.outward, self.inward)}
        measures = by_measure(self.bench.alternate(runs, rounds))
        return {measure: seconds for measure, by_run in measures.items() for seconds in by_run.values()}

    def report(self, section, name, count):
        count = self.bench.size(count, count // 10)
        self._times(1, rounds=1)
        fixed = self._times(1, rounds=1)
        section.table("A run with one message, which is taken off", "ms", fixed, scale=1e3)
        rates = {
            measure: [(count - 1) / max(each - min(fixed[measure]), 1e-3) for each in seconds]
            for measure, seconds in self._times(count, rounds=3).items()
        }
        for way, ours, a, b in (("to", OUT, DRAIN, WRITE), ("from", IN, PUBLISH, READ)):
            if ours in rates:
                both = [1 / (1 / x + 1 / y) for x, y in zip(rates[a], rates[b], strict=True)]
                samples = {ours: rates[ours], BOTH: both, a: rates[a], b: rates[b]}
                table = section.table(f"{count:,} {way} {name}", "messages/s", samples, baseline=BOTH)
                section.target(f"{way} {name}: against {BOTH}", table.ratio(ours, BOTH), "at least", 0.7)
                section.distances[f"{way} {name}"] = table.ratio(BOTH, ours)


def redis(bench, section):
    """To a Redis stream, and from one into rows."""
    _Trial(bench, partial(_client_of, RedisClient, RedisStream)).report(section, "Redis", 30_000)


def rabbitmq(bench, section):
    """To a RabbitMQ queue, and from one into rows."""
    _Trial(bench, partial(_client_of, RabbitClient, RabbitQueue)).report(section, "RabbitMQ", 15_000)


def kafka(bench, section):
    """To a topic of librdkafka's mock cluster, and from one into rows."""
    new_topic = partial(KafkaTopic, bench.keep(KafkaMock()).address)
    _Trial(bench, partial(_client_of, KafkaClient, new_topic)).report(section, "Kafka's mock", 20_000)


def webhook(bench, section):
    """To an HTTP server on loopback."""
    endpoint = bench.keep(Endpoint())
    _Trial(bench, partial(nullcontext, WebhookClient(endpoint.url)), endpoint).report(section, "a webhook", 2_000)
