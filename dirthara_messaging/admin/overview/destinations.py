"""A destination's line in the overview."""

from dataclasses import dataclass
from datetime import datetime

from django.utils.translation import gettext as _

from ...context.schemas import active_schema
from ...operations import readiness
from ...operations.errors import summary
from ...operations.overview import COUNTED_STATES, Backlog
from ...store.states import State
from ...text import printable
from ..display import Figure, duration, lines, relative
from ..links import Links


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
    stranded: bool
    # No retrying row was found, but there are more waiting rows than were searched.
    may_hide_retries: bool
    down_since: str
    untried_outage_since: str
    error: str
    full_error: str


def destination_line(backlog: Backlog, now: datetime, links: Links) -> DestinationLine:
    name, age, counts = backlog.destination, backlog.oldest_due_age, backlog.counts
    failed_checks = {check for check, _detail in readiness.judge_backlog(backlog)}
    # The first that holds is the likeliest cause of the others.
    statuses = [
        (not backlog.known, _("Unknown"), "failed"),
        (backlog.down_since, _("Down"), "failed"),
        (readiness.ROUTES in failed_checks, _("No handler"), "failed"),
        (readiness.OLDEST_DUE in failed_checks, _("Overdue"), "failed"),
        (counts[State.FAILED], _("Failures"), "failed"),
        (counts[State.STALE], _("Stale claims"), "failed"),
        (readiness.HELD_ROWS in failed_checks, _("Stranded rows"), "failed"),
        (readiness.RETRYING_ROWS in failed_checks, _("Retrying"), "failed"),
        (counts[State.RETRYING], _("Retrying"), "retrying"),
        (backlog.untried_outage_since, _("Not tried since outage"), "retrying"),
        (backlog.dispatched, _("OK"), "delivered"),
        (True, _("Stores only"), "scheduled"),
    ]
    status, tone = next((label, tone) for holds, label, tone in statuses if holds)
    # An outage's error may quote any tenant's message.
    error = "" if active_schema() else backlog.last_error
    return DestinationLine(
        name=printable(name),
        url=links.rows(destination=name),
        status=status,
        tone=tone,
        known=backlog.known,
        figures={each.value: Figure(counts[each], links.rows(destination=name, state=each)) for each in COUNTED_STATES},
        oldest_due="" if age is None else duration(age),
        overdue=readiness.OLDEST_DUE in failed_checks,
        stranded=readiness.HELD_ROWS in failed_checks,
        may_hide_retries=backlog.dispatched and counts[State.RETRYING] == (0, True),
        down_since=relative(backlog.down_since, now) if backlog.down_since else "",
        untried_outage_since=relative(since, now) if (since := backlog.untried_outage_since) else "",
        error=printable(summary(error)),
        full_error=lines(error),
    )
