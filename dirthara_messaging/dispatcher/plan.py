"""Which destinations a dispatcher serves, and the reasons for which it refuses to start."""

from collections.abc import Sequence

from ..conf import DestinationSettings, Problems
from ..conf.problems import suggest
from ..destinations import Destination, deliverable_destinations, destination_for
from ..exceptions import DispatchError, OutboxDisabled
from ..registry import Catalog
from ..schema import PROJECTION_PREFIX


def is_allowed(catalog: Catalog, destination: DestinationSettings) -> bool:
    """`log` counts messages as delivered that nobody received."""
    return destination.transport != "log" or catalog.settings.environment in ("dev", "test")


def served_destinations(catalog: Catalog, asked: Sequence[str]) -> list[Destination]:
    if not catalog.settings.enabled:
        raise OutboxDisabled('The outbox is off. Set DIRTHARA_MESSAGING["ENABLED"] to True to dispatch.')
    served = [_asked_for(catalog, name) for name in dict.fromkeys(asked)] or deliverable_destinations(catalog)
    if not asked:
        _require_something_routed(catalog, served)
    problems = Problems()
    for destination in served:
        if not is_allowed(catalog, destination.settings):
            raise DispatchError(
                f'"{destination.name}" has the transport "log", which drops messages, and ENVIRONMENT is'
                f' "{catalog.settings.environment}". Give it a real transport, or set ENVIRONMENT to "dev" or "test".'
            )
        destination.check(problems)
    problems.raise_any()
    return served


def _asked_for(catalog: Catalog, name: str) -> Destination:
    settings = catalog.destinations.get(name.strip()) or catalog.destinations.get(PROJECTION_PREFIX + name.strip())
    if settings is None:
        raise DispatchError(f'There is no destination "{name}". {suggest(name, catalog.destinations)}')
    destination = destination_for(catalog, settings)
    if not destination.is_dispatched:
        reason = "is a PUBLISHER, which has no rows" if settings.publisher else 'has the transport "none"'
        raise DispatchError(f'"{name}" {reason}, so there is nothing to dispatch. Give it a real TRANSPORT.')
    return destination


def _require_something_routed(catalog: Catalog, served: Sequence[Destination]) -> None:
    settings = catalog.settings
    routed = {name for route in (*settings.routes.values(), *settings.events.values()) for name in route.to}
    stored_only = sorted(name for name in routed if catalog.destinations[name].transport == "none")
    receiving = [each for each in served if each.name in routed or each.name not in settings.destinations]
    if stored_only and not receiving and not any(each.is_transactional for each in served):
        raise DispatchError(
            f'Everything is routed to the transport "none" ({", ".join(stored_only)}), which only stores.'
            " Give a destination a real TRANSPORT."
        )
