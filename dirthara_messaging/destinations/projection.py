"""A projection: local handlers of its own, for the events that they name."""

from ..conf import Problems
from ..conf.problems import Mistake, suggest
from .local import LocalDestination


class ProjectionDestination(LocalDestination):
    def check(self, problems: Problems) -> None:
        if not self.can_deliver:
            complaint = f"has no @projection_handler. {suggest(self.name, self.catalog.handlers)}"
            problems.add(Mistake.UNKNOWN_DESTINATION, ("DESTINATIONS", self.name), complaint)
