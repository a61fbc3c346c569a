"""OpenTelemetry spans around publishing and delivery, with W3C trace context in the headers."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from .envelope import Envelope
from .exceptions import dotted

_SYSTEM = "dirthara_messaging"


def enabled() -> bool:
    """True once the project has installed a tracer provider. Until then nothing is imported or paid."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def _attributes(operation: str, destination: str) -> dict[str, str]:
    return {
        "messaging.system": _SYSTEM,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
    }


def creation_headers(message_id: str, destination: str) -> dict[str, str]:
    """Record a `create` span for a message, and return its context as headers."""
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    attributes = _attributes("create", destination) | {"messaging.message.id": message_id}
    span = trace.get_tracer(_SYSTEM).start_span(
        f"create {destination}", kind=trace.SpanKind.PRODUCER, attributes=attributes
    )
    headers: dict[str, str] = {}
    # Not the global propagator: baggage may hold what must not reach a row or another company.
    TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(span))
    span.end()
    return headers


@contextmanager
def delivery_span(envelopes: Sequence[Envelope], *, local: bool) -> Iterator[None]:
    """A `process` or `send` span: linked to each message's creation, and the child of a lone message's."""
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    operation, kind = ("process", trace.SpanKind.CONSUMER) if local else ("send", trace.SpanKind.CLIENT)
    parents = [TraceContextTextMapPropagator().extract(envelope.headers) for envelope in envelopes]
    origins = [trace.get_current_span(parent).get_span_context() for parent in parents]
    with trace.get_tracer(_SYSTEM).start_as_current_span(
        f"{operation} {envelopes[0].destination}",
        context=parents[0] if len(parents) == 1 else None,
        kind=kind,
        attributes=_attributes(operation, envelopes[0].destination),
        links=[trace.Link(origin) for origin in origins if origin.is_valid],
        # An error's text may hold secrets; its type is all that the conventions ask for.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        if len(envelopes) == 1:
            span.set_attribute("messaging.message.id", envelopes[0].id)
        else:
            span.set_attribute("messaging.batch.message_count", len(envelopes))
        try:
            yield
        except BaseException as error:
            mark_failure([error])
            raise


def mark_failure(outcomes: Iterable[object]) -> None:
    """Give the current span the first error among the outcomes, as a batch returns its errors and raises none."""
    from opentelemetry import trace

    error = next((outcome for outcome in outcomes if isinstance(outcome, BaseException)), None)
    if error is not None:
        span = trace.get_current_span()
        span.set_attribute("error.type", dotted(type(error)).removeprefix("builtins."))
        span.set_status(trace.StatusCode.ERROR)
