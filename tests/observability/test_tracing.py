"""With the real SDK, and a dispatcher in this process so that its spans can be read."""

import pytest
from django.db import transaction
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes as conventions
from opentelemetry.trace import SpanKind, StatusCode

from dirthara_messaging import message_handler, outbox
from tests.support.commands import manage
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job, Parcel
from tests.transports.streams import RabbitQueue, RedisStream

pytestmark = pytest.mark.django_db(transaction=True)


class Spans(InMemorySpanExporter):
    def named(self, name):
        return [span for span in self.get_finished_spans() if span.name == name]

    def ancestry(self, span):
        by_id = {each.context.span_id: each for each in self.get_finished_spans()}
        return [span.name, *(self.ancestry(by_id[span.parent.span_id]) if span.parent else [])]


@pytest.fixture
def spans(monkeypatch):
    spans, provider = Spans(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    # set_tracer_provider() works once in a process, and could not be undone.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return spans


def span(name):
    return trace.get_tracer("tests").start_as_current_span(name)


def dispatch():
    assert manage("outbox_dispatch", "--once").code == 0


def handle_parcels():
    @message_handler
    def unpack(parcel: Parcel) -> None:
        with span("handler"):
            outbox.publish(Job(parcel.number))


def test_without_a_provider_rows_carry_no_trace():
    with span("request"):
        commit([Job(1)])

    assert rows.get().headers == {}


def test_a_trace_runs_from_the_request_through_rows_to_each_handler(spans, configure):
    configure(ROUTES={"tests.testapp.messages.Job": "local", "tests.testapp.messages.Parcel": "local"})
    handle_parcels()
    with span("request"):
        commit([Parcel(1)])

    dispatch()

    assert spans.ancestry(spans.named("process local")[-1]) == [
        *("process local", "create local", "handler"),
        *("process local", "create local", "request"),
    ]
    create, process = spans.named("create local")[0], spans.named("process local")[0]
    assert (create.kind, process.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert [link.context.span_id for link in process.links] == [create.context.span_id]
    assert dict(process.attributes) == {
        conventions.MESSAGING_SYSTEM: "dirthara_messaging",
        conventions.MESSAGING_OPERATION_NAME: "process",
        conventions.MESSAGING_OPERATION_TYPE: conventions.MessagingOperationTypeValues.PROCESS.value,
        conventions.MESSAGING_DESTINATION_NAME: "local",
        conventions.MESSAGING_MESSAGE_ID: str(rows.earliest("id").message_id),
    }


def test_each_attempt_is_a_span_and_a_failed_one_names_only_the_errors_type(spans, configure):
    configure(RETRY_SCHEDULE=[0])
    commit([Job(1, "fail 1")])

    dispatch()

    failed, passed = spans.named("process local")
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "RuntimeError")
    assert "scripted" not in failed.to_json()
    assert (passed.status.status_code, passed.parent) == (StatusCode.UNSET, failed.parent)


def test_a_pipelined_send_links_to_each_message_and_shows_a_failure(spans, broker, configure):
    configure(DESTINATIONS={"remote": broker.destination("PipelinedTransport")})
    commit([*map(Parcel, range(30)), Parcel(30, "permanent")])

    dispatch()

    sends = spans.named("send remote")
    linked = [link.context.span_id for send in sends for link in send.links]
    assert linked == [create.context.span_id for create in spans.named("create remote")]
    assert {send.kind for send in sends} == {SpanKind.CLIENT}
    assert sum(send.attributes.get(conventions.MESSAGING_BATCH_MESSAGE_COUNT, 1) for send in sends) == 31
    assert sends[-1].attributes["error.type"] == "dirthara_messaging.exceptions.PermanentFailure"


def test_baggage_reaches_no_row(spans):
    token = context.attach(baggage.set_baggage("user", "alice"))
    try:
        commit([Job(1)])
    finally:
        context.detach(token)

    assert set(rows.get().headers) == {"traceparent"}


def test_a_damaged_traceparent_begins_a_new_trace(spans):
    with transaction.atomic():
        outbox.publish(Job(1), headers={"traceparent": "nonsense"})

    dispatch()

    assert effects() == [1]
    assert spans.ancestry(spans.named("process local")[0]) == ["process local"]


@pytest.mark.parametrize(
    "broker_kind",
    [
        pytest.param(RedisStream, marks=pytest.mark.service("redis")),
        pytest.param(RabbitQueue, marks=pytest.mark.service("rabbitmq")),
    ],
)
def test_a_trace_crosses_a_broker_and_the_inbox(spans, configure, broker_kind):
    handle_parcels()
    with broker_kind() as stream:
        source = stream.source({"testapp.Parcel": "tests.testapp.messages.Parcel"})
        configure(DESTINATIONS={"remote": stream.destination()}, SOURCES={"in": source})
        vendor = trace.TraceState([("vendor", "opaque")])
        caller = trace.SpanContext(7, 8, is_remote=True, trace_flags=trace.TraceFlags(1), trace_state=vendor)
        with trace.use_span(trace.NonRecordingSpan(caller)):
            commit([Parcel(1), Parcel(2)])

        dispatch()
        assert manage("outbox_consume", "in", "--once").code == 0
        dispatch()

    handlers, creations = spans.named("handler"), spans.named("create remote")
    assert [(each.context.trace_id, each.context.trace_state) for each in handlers] == [(7, vendor)] * 2
    assert [each.parent.span_id for each in spans.named("process local")[:2]] == [
        each.context.span_id for each in creations
    ]
