"""A destination's line in the overview."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils.translation import gettext as _

from ...conf import get_settings
from ...operations.browse import summary
from ...operations.overview import Backlog
from ...text import printable
from ..display import Figure, duration, lines, relative
from ..links import Links

FIGURES = ("due", "scheduled", "held", "processing", "failed", "stale", "unhandled")


@dataclass(frozen=True)
class DestinationLine:
    name: str
    url: str
    status: str
    # The state whose colour the status borrows.
    tone: str
    known: bool
    figures: dict[str, Figure]
    oldest_due: str
    overdue: bool
    down_since: str
    error: str
    full_error: str


def destination_line(backlog: Backlog, now: datetime, links: Links, *, retrying: bool) -> DestinationLine:
    name, age = backlog.destination, backlog.oldest_due_age
    patience = get_settings().readiness.max_due_seconds
    overdue = backlog.dispatched and patience is not None and age is not None and age > timedelta(seconds=patience)
    # The first that holds is the likeliest cause of the others.
    troubles = {
        _("Unknown"): not backlog.known,
        _("Down"): backlog.down_since,
        _("No handler"): backlog.unhandled,
        _("Overdue"): overdue,
        _("Failures"): backlog.failed,
        _("Stale claims"): backlog.stale,
    }
    trouble = next((label for label, holds in troubles.items() if holds), None)
    if trouble:
        status, tone = trouble, "failed"
    elif retrying:
        status, tone = _("Retrying"), "retrying"
    else:
        status, tone = (_("OK"), "delivered") if backlog.dispatched else (_("Stores only"), "scheduled")
    return DestinationLine(
        name=printable(name),
        url=links.rows(destination=name),
        status=status,
        tone=tone,
        known=backlog.known,
        figures={each: Figure(getattr(backlog, each), links.rows(destination=name, state=each)) for each in FIGURES},
        oldest_due="" if age is None else duration(age),
        overdue=overdue,
        down_since=relative(backlog.down_since, now) if backlog.down_since else "",
        error=printable(summary(backlog.last_error)),
        full_error=lines(backlog.last_error),
    )
