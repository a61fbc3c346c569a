"""One class for each kind of destination. A new kind is a new class, listed here."""

from ..conf import DestinationSettings
from ..registry import Catalog
from .base import Destination
from .local import LocalDestination
from .projection import ProjectionDestination
from .remote import RemoteDestination
from .source import SourceDestination

__all__ = ["Destination", "all_destinations", "deliverable_destinations", "destination_for"]

_KINDS: dict[str, type[Destination]] = {
    "local": LocalDestination,
    "projection": ProjectionDestination,
    "source": SourceDestination,
    "remote": RemoteDestination,
    "none": Destination,
}


def destination_for(catalog: Catalog, settings: DestinationSettings) -> Destination:
    return _KINDS[settings.kind](catalog, settings)


def all_destinations(catalog: Catalog) -> dict[str, Destination]:
    return {name: destination_for(catalog, settings) for name, settings in catalog.destinations.items()}


def deliverable_destinations(catalog: Catalog) -> list[Destination]:
    """Those with something to deliver with: a transport, a handler or a source."""
    return [each for each in all_destinations(catalog).values() if each.can_deliver]
