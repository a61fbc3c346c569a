"""Which destinations a dispatcher serves, and the reasons for which it refuses to start."""

from collections.abc import Sequence

from ..conf import Destination
from ..conf.problems import suggest
from ..exceptions import DispatchError, OutboxDisabled
from ..registry import Catalog
from ..schema import PROJECTION_PREFIX, SOURCE_PREFIX
from ..transports.loading import build_transport


def dispatched_destinations(catalog: Catalog) -> list[Destination]:
    """Those with something to send with: a transport, a handler or a source."""
    return [
        each
        for each in catalog.destinations.values()
        if each.is_dispatched
        and (not each.is_local or catalog.handlers_at(each.name) or each.name.startswith(SOURCE_PREFIX))
    ]


def is_allowed(catalog: Catalog, destination: Destination) -> bool:
    """`log` counts messages as delivered that nobody received."""
    return destination.transport != "log" or catalog.settings.environment in ("dev", "test")


def served_destinations(catalog: Catalog, asked: Sequence[str]) -> list[Destination]:
    if not catalog.settings.enabled:
        raise OutboxDisabled('The outbox is off. Set DIRTHARA_MESSAGING["ENABLED"] to True to dispatch.')
    served = [_asked_for(catalog, name) for name in dict.fromkeys(asked)] or dispatched_destinations(catalog)
    if not asked:
        _require_something_routed(catalog, served)
    for destination in served:
        if not is_allowed(catalog, destination):
            raise DispatchError(
                f'"{destination.name}" has the transport "log", which drops messages, and ENVIRONMENT is'
                f' "{catalog.settings.environment}". Give it a real transport, or set ENVIRONMENT to "dev" or "test".'
            )
        if not destination.is_local:
            build_transport(destination).close()
    return served


def _asked_for(catalog: Catalog, name: str) -> Destination:
    destination = catalog.destinations.get(name.strip()) or catalog.destinations.get(PROJECTION_PREFIX + name.strip())
    if destination is None:
        raise DispatchError(f'There is no destination "{name}". {suggest(name, catalog.destinations)}')
    if not destination.is_dispatched:
        reason = "is a PUBLISHER, which has no rows" if destination.publisher else 'has the transport "none"'
        raise DispatchError(f'"{name}" {reason}, so there is nothing to dispatch. Give it a real TRANSPORT.')
    return destination


def _require_something_routed(catalog: Catalog, served: Sequence[Destination]) -> None:
    settings = catalog.settings
    routed = {name for route in (*settings.routes.values(), *settings.events.values()) for name in route.to}
    stored_only = sorted(name for name in routed if catalog.destinations[name].transport == "none")
    receiving = [each for each in served if each.name in routed or each.name not in settings.destinations]
    if stored_only and not receiving and not any(each.is_local for each in served):
        raise DispatchError(
            f'Everything is routed to the transport "none" ({", ".join(stored_only)}), which only stores.'
            " Give a destination a real TRANSPORT."
        )
