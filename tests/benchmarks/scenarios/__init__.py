"""A scenario is a function of the bench and its section of the report. --list shows its docstring's first line."""

from . import draining, idling, peers, publishing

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
}
_ONLY_WHEN_NAMED = [peers.peer_settings]


def _named(scenarios):
    return {scenario.__name__.replace("_", "-"): scenario for scenario in scenarios}


_USUAL = _named(scenario for group in _GROUPS.values() for scenario in group)
SCENARIOS = _USUAL | _named(_ONLY_WHEN_NAMED)
GROUPS = {name: list(_named(group)) for name, group in _GROUPS.items()} | {"usual": list(_USUAL)}
# The chart has the first table of each.
CHARTED = ["drain", "publish"]
