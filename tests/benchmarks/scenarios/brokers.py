"""From PostgreSQL to each broker and back, against what the two ends manage alone.

Work that passes two ends of rates a and b in turn cannot be faster than 1/(1/a + 1/b), unless they overlap.
What we send, the broker's own client reads and checks. What the client writes, we read into rows.
Connecting and joining a group can take longer than so short a run, and vary, so these rates, ours and the client's
alike, run from the first acknowledged batch to the last. Ours are read from the times on the rows.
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
from ..harness.clock import Flow, Stopwatch

OUT, IN = "outbox_dispatch", "outbox_consume"
DRAIN, PUBLISH, WRITE, READ = "our no-op drain", "our publish_many", "the client writes", "the client reads"
BOTH = "the two ends in turn"


def _send(client):
    destinations = {"sink": client.destination}
    with override_settings(DIRTHARA_MESSAGING={"ROUTES": routed(), "DESTINATIONS": destinations}):
        _run_once(f"{client.transport}-out", OUT)


def _consume(client):
    sources = {"broker": client.source | {"TYPES": {ORDER_NAME: ORDER}}}
    with override_settings(DIRTHARA_MESSAGING={"ROUTES": routed("local"), "SOURCES": sources}):
        _run_once(f"{client.transport}-in", IN, "broker")


def _run_once(profile, *arguments):
    with Stopwatch(profile):
        call_command(*arguments, "--once", verbosity=0)


def _client_write(client, count):
    event = {"specversion": "1.0", "source": "benchmark", "type": ORDER_NAME, "datacontenttype": "application/json"}
    event["time"] = "2026-01-01T00:00:00.000000Z"
    events = (event | {"id": f"{number:036d}", "data": payload(number)} for number in range(count))
    bodies = [json.dumps(each, separators=(",", ":")).encode() for each in events]
    client.write(bodies, flow := Flow())
    return flow.rate


def _client_read(client, count):
    _check(client.read(flow := Flow()), count)
    return flow.rate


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

    def _rate_of_rows(self):
        """`due_at` is when a row was stored or, once it is delivered, when it was settled."""
        flow = Flow()
        totals = f"SELECT sum(count(*)) OVER (ORDER BY due_at), due_at FROM {MESSAGE_TABLE} GROUP BY 2 ORDER BY 2"
        for total, moment in self.database.query(totals):
            flow.mark(int(total), moment.timestamp())
        return flow.rate

    def alone(self, count):
        self.database.empty()
        self.database.level()
        publish = 1 / self.sender.call("timed_fill", range(count))
        checked_drain(self.sender, self.database, range(count), profile=None)
        return {PUBLISH: publish, DRAIN: self._rate_of_rows()}

    def outward(self, count):
        self.database.empty()
        self.sender.call("fill", range(count))
        self.database.level()
        with self.new_client() as client:
            self.bench.report.environment[client.transport] = client.describe()
            self.sender.call(_send, client)
            if self.sender.call("unsettled"):
                raise BenchmarkError("Not every message was acknowledged.")
            if self.endpoint:
                self._check_endpoint(count)
                return {OUT: self._rate_of_rows()}
            return {OUT: self._rate_of_rows(), READ: self.sender.call(_client_read, client, count)}

    def inward(self, count):
        self.database.empty()
        self.database.level()
        with self.new_client() as client:
            written = self.sender.call(_client_write, client, count)
            if self.endpoint:
                self._check_endpoint(count)
                return {WRITE: written}
            self.consumer.call(_consume, client)
        rows = self.database.query(f"SELECT payload FROM {MESSAGE_TABLE} WHERE destination = 'local'")
        arrivals.check([json.loads(stored)["order_id"] for (stored,) in rows], range(count))
        return {WRITE: written, IN: self._rate_of_rows()}

    def _check_endpoint(self, count):
        _check(self.endpoint.accepted, count)
        self.endpoint.accepted.clear()
        self.endpoint.requests.clear()

    def report(self, section, name, count):
        count = self.bench.size(count, count // 10)
        self.alone(100)
        runs = {run.__name__: partial(run, count) for run in (self.alone, self.outward, self.inward)}
        measures = by_measure(self.bench.alternate(runs))
        rates = {measure: values for measure, by_run in measures.items() for values in by_run.values()}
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
