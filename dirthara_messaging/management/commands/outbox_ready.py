from collections.abc import Iterator
from typing import Any

from django.core.management.base import CommandError

from ...outbox.operations.diagnosis import Diagnosis, diagnose
from ...outbox.operations.overview import COUNT_LIMIT, Backlog, Overview
from ...outbox.operations.readiness import CHECKS, Report, check_readiness
from ...outbox.store import Store
from ..output import NEEDS_ATTENTION, OperatorCommand, local_time, shortened, table

_COUNTS = ("due", "scheduled", "held", "processing", "failed")


class Command(OperatorCommand):
    help = (
        "Show each destination's backlog, what is stuck and why."
        " Exits with 1 if this process cannot work, and with 3 if the backlog needs a person."
    )
    # Settings that cannot work are one of its findings.
    requires_system_checks = []

    def handle(self, *args: Any, **options: Any) -> None:
        report, destinations = check_readiness(self.named_aliases(), COUNT_LIMIT), []
        for overview in report.overviews:
            self.say(f'Database "{overview.database}"', *_backlog_lines(overview), "")
            for backlog in overview.backlogs:
                diagnosis = diagnose(Store.using(overview.database), backlog.destination, overview.now)
                destinations.append(_as_json(overview, backlog, diagnosis))
                if lines := list(_trouble_lines(backlog, diagnosis)):
                    self.say(f'Destination "{backlog.destination}"', *lines, "")
        self._conclude(report, destinations)

    def _conclude(self, report: Report, destinations: list[dict[str, Any]]) -> None:
        self.emit(
            {
                "status": report.status,
                "checks": {check.name: report.outcome(check) for check in CHECKS},
                "findings": [
                    each._asdict() | {"check": each.check.name, "code": each.check.code} for each in report.findings
                ],
                "destinations": destinations,
            }
        )
        for check, detail, database, destination in report.findings:
            place = ", ".join(filter(None, (database, destination)))
            self.say(f"{check.code}{f' ({place})' if place else ''}: {detail}")
        if not report.can_work:
            raise CommandError("Not ready: this process cannot work.")
        if not report.is_ready:
            reason = "the backlog needs a person" if report.findings else "the database was too busy to read"
            raise CommandError(f"Not ready: {reason}.", returncode=NEEDS_ATTENTION)
        self.say("Ready.")


def _backlog_lines(overview: Overview) -> list[str]:
    rows = [
        (
            backlog.destination,
            *(getattr(backlog, name) for name in _COUNTS),
            None if backlog.oldest_due_age is None else f"{backlog.oldest_due_age.total_seconds():,.0f} s",
        )
        for backlog in overview.backlogs
    ]
    return table(["DESTINATION", *map(str.upper, _COUNTS), "OLDEST DUE"], rows, indent="  ")


def _trouble_lines(backlog: Backlog, diagnosis: Diagnosis) -> Iterator[str]:
    if backlog.down_since:
        yield f"  Down since {local_time(backlog.down_since)}: {_outage(backlog)}"
    if diagnosis.errors:
        groups = [(f"{each.rows:,}", each.state, each.error) for each in diagnosis.errors]
        yield from table(["ROWS", "STATE", "ERROR"], groups, indent="  ")
    if diagnosis.blocked:
        yield f"  Blocked keys: {diagnosis.blocked_count}"
        keys = [(shortened(each.key, 60), each.behind, each.message_id, each.state) for each in diagnosis.blocked]
        yield from table(["KEY", "ROWS BEHIND", "BLOCKED BY", "STATE"], keys, indent="  ")


def _outage(backlog: Backlog) -> str | None:
    return backlog.last_error.partition("\n")[0] if backlog.down_since else None


def _as_json(overview: Overview, backlog: Backlog, diagnosis: Diagnosis) -> dict[str, Any]:
    counts = {name: getattr(backlog, name) for name in (*_COUNTS, "stale", "unhandled")}
    counts["blocked_keys"] = diagnosis.blocked_count
    age = backlog.oldest_due_age
    return {
        "database": overview.database,
        "destination": backlog.destination,
        "known": backlog.known,
        **{name: count.value for name, count in counts.items()},
        "capped": [name for name, count in counts.items() if count and count.capped],
        "oldest_due_seconds": None if age is None else age.total_seconds(),
        "down_since": backlog.down_since,
        "outage": _outage(backlog),
        "errors": [each._asdict() for each in diagnosis.errors],
        "blocked": [each._asdict() | {"behind": each.behind.value} for each in diagnosis.blocked],
    }
