"""Every scenario, by name and group. --list shows the first line of its docstring."""

from . import (
    big_tables,
    brokers,
    buses,
    draining,
    growth,
    handlers,
    idling,
    in_tests,
    many_events,
    operations,
    peers,
    publishing,
    shapes,
    startup,
    steady,
    withdrawing,
)

_GROUPS = {
    "headline": [peers.publish, peers.drain, peers.local],
    "core": [
        publishing.publish_many,
        draining.keyed,
        draining.concurrency,
        idling.latency,
        publishing.publishers,
        draining.databases,
        idling.idle,
        draining.dispatchers,
        draining.destinations,
    ],
    "scale": [growth.backlog, growth.million, growth.large, growth.snapshot],
    "tables": [big_tables.claims, big_tables.admin, big_tables.readiness],
    "handlers": [
        handlers.batch_projection,
        handlers.handler_kinds,
        handlers.context,
        many_events.many_events,
        withdrawing.cancel,
        withdrawing.erase,
    ],
    "brokers": [brokers.redis, brokers.rabbitmq, brokers.kafka, brokers.webhook],
    "wide": [
        startup.startup,
        shapes.payloads,
        shapes.events,
        buses.buses,
        operations.operations,
        in_tests.drain_outbox,
    ],
}
_ONLY_WHEN_NAMED = [steady.steady, peers.peer_settings]


def _named(scenarios):
    return {scenario.__name__.replace("_", "-"): scenario for scenario in scenarios}


_USUAL = _named(scenario for group in _GROUPS.values() for scenario in group)
SCENARIOS = _USUAL | _named(_ONLY_WHEN_NAMED)
GROUPS = {name: list(_named(group)) for name, group in _GROUPS.items()} | {"usual": list(_USUAL)}
# The chart has the first table of each.
CHARTED = ["drain", "publish"]
