"""Metrics for prometheus_client. Needs the extra "prometheus"."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from typing import Any

from django.db import Error, connections
from django.dispatch import Signal
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from . import signals
from .envelope import Envelope
from .exceptions import DispatchError
from .outbox.announcements import rows_published
from .registry import get_catalog
from .store.databases import outbox_aliases
from .store.states import State

__all__ = ["BacklogCollector", "TrafficCollector", "register_metrics", "serve_metrics"]

logger = logging.getLogger("dirthara_messaging")

_PREFIX = "dirthara_outbox"
_LABELS = ["database", "destination"]
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800, 7200, 86400)


class BacklogCollector(Collector):
    """Gauges read from the outbox's databases at each scrape. Every process reports the same figures."""

    def __init__(self, count_limit: int = 10_000) -> None:
        self.count_limit = count_limit

    def describe(self) -> list[GaugeMetricFamily]:
        """Without this, registering would query the database."""
        return [
            GaugeMetricFamily(f"{_PREFIX}_{name}", text, labels=labels)
            for name, text, labels in [
                ("database_up", "1 if the outbox could be read.", ["database"]),
                ("rows", f"Unfinished rows, counted up to {self.count_limit}.", [*_LABELS, "state"]),
                ("oldest_due_age_seconds", "How long the oldest due row has waited.", _LABELS),
                ("stale_claims", "Rows whose dispatcher let its lease end.", _LABELS),
                ("destination_down", "1 while rows wait for an outage to end.", _LABELS),
            ]
        ]

    def collect(self) -> list[GaugeMetricFamily]:
        from .operations.overview import BACKLOG_STATES, read_overview
        from .operations.reader import reading

        up, rows, age, stale, down = families = self.describe()
        for alias in outbox_aliases():
            try:
                with reading(alias) as reader:
                    overview = read_overview(reader, self.count_limit)
            except Error as error:
                logger.warning('Could not read the backlog of "%s" (%s).', alias, type(error).__name__)
                up.add_metric([alias], 0)
                continue
            up.add_metric([alias], 1)
            for backlog in overview.backlogs:
                labels = [alias, backlog.destination]
                for state in BACKLOG_STATES:
                    rows.add_metric([*labels, state.value], backlog.counts[state].value)
                stale.add_metric(labels, backlog.counts[State.STALE].value)
                down.add_metric(labels, backlog.down_since is not None)
                destination = get_catalog().destinations.get(backlog.destination)
                # Rows that are only stored grow old by design, and must not set off an alert on age.
                if not destination or destination.transport != "none":
                    age.add_metric(labels, backlog.oldest_due_age.total_seconds() if backlog.oldest_due_age else 0)
        return families


class TrafficCollector(Collector):
    """Counters and latency of what this process does, for as long as the collector lives."""

    def __init__(self) -> None:
        self._published = Counter(f"{_PREFIX}_published", "Rows committed.", _LABELS, registry=None)
        self._counters = {
            signal: Counter(f"{_PREFIX}_{name}", text, _LABELS, registry=None)
            for signal, name, text in [
                (signals.message_delivered, "delivered", "Rows delivered."),
                (signals.message_retried, "retried", "Failed attempts that another will follow."),
                (signals.message_failed, "failed", "Rows that failed for good."),
            ]
        }
        self._latency = Histogram(
            f"{_PREFIX}_delivery_latency_seconds",
            "From publishing to delivery.",
            _LABELS,
            buckets=_LATENCY_BUCKETS,
            registry=None,
        )
        self._metrics: list[Counter | Histogram] = [self._published, *self._counters.values(), self._latency]
        for signal in self._counters:
            signal.connect(self._count)
        rows_published.connect(self._count_published)

    def _count_published(self, counts: Mapping[str, int], using: str, **kwargs: Any) -> None:
        for destination, count in counts.items():
            self._published.labels(using, destination).inc(count)

    def _count(self, signal: Signal, envelope: Envelope, using: str, **kwargs: Any) -> None:
        self._counters[signal].labels(using, envelope.destination).inc()
        if signal is signals.message_delivered:
            waited = (datetime.now(UTC) - envelope.created_at).total_seconds()
            self._latency.labels(using, envelope.destination).observe(max(waited, 0))

    def describe(self) -> list[Metric]:
        return [family for metric in self._metrics for family in metric.describe()]

    def collect(self) -> Iterator[Metric]:
        stored = [name for name, each in get_catalog().destinations.items() if not each.publisher]
        for metric in self._metrics:
            # A series that began at 1 would hide its first failure from increase().
            for alias in outbox_aliases():
                for name in stored:
                    metric.labels(alias, name)
            yield from metric.collect()


def register_metrics(registry: CollectorRegistry = REGISTRY) -> None:
    """Add both collectors. It queries nothing, so AppConfig.ready() may call it, and more than once."""
    _register_once(registry)


@cache
def _register_once(registry: CollectorRegistry) -> None:
    registry.register(BacklogCollector())
    registry.register(TrafficCollector())


class _OutsideRequests(CollectorRegistry):
    """The server gives each scrape a new thread, whose connections nobody else would close."""

    _one_at_a_time = threading.Lock()

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        super().__init__()
        self._collect = collect

    def collect(self) -> list[Metric]:
        with self._one_at_a_time:
            try:
                return list(self._collect())
            finally:
                connections.close_all()

    def restricted_registry(self, names: Iterable[str]) -> Any:
        """For `/metrics?name[]=`."""
        return _OutsideRequests(REGISTRY.restricted_registry(names).collect)


@contextmanager
def serve_metrics(host: str, port: int) -> Iterator[None]:
    """Serve the default registry, with the outbox's metrics and the project's own."""
    register_metrics()
    try:
        server, thread = start_http_server(port, host, _OutsideRequests(REGISTRY.collect))
    except (OSError, UnicodeError) as error:
        raise DispatchError(
            f"Cannot serve metrics on {host}:{port}: {getattr(error, 'strerror', None) or 'no valid host'}."
            " Choose another --metrics-port or --metrics-host."
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
