from collections.abc import Iterator
from typing import Any

from django.core.management.base import CommandError

from ...operations.failures import failure_groups, largest_groups
from ...operations.keys import blocked_keys
from ...operations.overview import BACKLOG_STATES, COUNTED_STATES, Backlog, Overview
from ...operations.reader import COUNT_LIMIT, Count, reading
from ...operations.readiness import CHECKS, check_readiness
from ...store.states import State, detailed_state
from ..output import NEEDS_ATTENTION, OperatorCommand, local_time, shortened, table

MOST_SHOWN = 10


class Command(OperatorCommand):
    help = (
        "Show each destination's backlog, what is stuck and why."
        " Exits with 1 if this process cannot work, and with 3 if the backlog needs a person."
    )
    # Settings that cannot work are one of its findings.
    requires_system_checks = []

    def handle(self, *args: Any, **options: Any) -> None:
        report = check_readiness(self.named_aliases(), COUNT_LIMIT)
        databases = [_describe(overview) for overview in report.overviews]
        self.emit(
            {
                "status": report.status,
                "checks": {check.name: report.outcome(check) for check in CHECKS},
                "findings": [
                    each._asdict() | {"check": each.check.name, "code": each.check.code} for each in report.findings
                ],
                "databases": databases,
            }
        )
        for overview, described in zip(report.overviews, databases, strict=True):
            self.say(f'Database "{overview.database}"', *_backlog_lines(overview), *_trouble_lines(described), "")
        for check, detail, database, destination in report.findings:
            place = ", ".join(filter(None, (database, destination)))
            self.say(f"{check.code}{f' ({place})' if place else ''}: {detail}")
        if not report.can_work:
            raise CommandError("Not ready: this process cannot work.")
        if not report.is_ready:
            reason = "the backlog needs a person" if report.findings else "the database was too busy to read"
            raise CommandError(f"Not ready: {reason}.", returncode=NEEDS_ATTENTION)
        down = any(each["down_since"] for described in databases for each in described["destinations"])
        self.say("Ready, until the outage keeps a row waiting longer than MAX_DUE_SECONDS." if down else "Ready.")


def _backlog_lines(overview: Overview) -> list[str]:
    rows = [
        (
            backlog.destination,
            *(backlog.counts[state] for state in BACKLOG_STATES),
            None if backlog.oldest_due_age is None else f"{backlog.oldest_due_age.total_seconds():,.0f} s",
        )
        for backlog in overview.backlogs
    ]
    return table(["DESTINATION", *map(str.upper, BACKLOG_STATES), "OLDEST DUE"], rows, indent="  ")


def _trouble_lines(described: dict[str, Any]) -> Iterator[str]:
    for each in described["destinations"]:
        if each["down_since"]:
            yield ""
            yield f'  "{each["destination"]}" is down since {local_time(each["down_since"])}: {each["outage"]}'
        elif since := each["untried_outage_since"]:
            yield ""
            when = local_time(since)
            yield f'  "{each["destination"]}" went down at {when} and has not been tried since: {each["outage"]}'
    if errors := described["errors"]:
        groups = [(_shown(each, "rows"), each["state"], each["destination"], each["error"]) for each in errors]
        yield from ("", *table(["ROWS", "STATE", "DESTINATION", "ERROR"], groups, indent="  "))
    if blocked := described["blocked"]:
        keys = [
            (_key(each), each["destination"], _shown(each, "behind"), each["message_id"], each["state"])
            for each in blocked
        ]
        yield from ("", *table(["BLOCKED KEY", "DESTINATION", "ROWS BEHIND", "BLOCKED BY", "STATE"], keys, indent="  "))
        if described["blocked_keys"] > len(blocked):
            yield f"  These are {len(blocked)} of {_shown(described, 'blocked_keys')} blocked keys."


def _key(blocked: dict[str, Any]) -> str:
    return shortened(blocked["key"], 60) + (f" (tenant {blocked['tenant']})" if "tenant" in blocked else "")


def _describe(overview: Overview) -> dict[str, Any]:
    with reading(overview.database) as reader:
        errors = [
            {"state": state.value, "destination": group.destination, "error": group.text, **_figures(rows=group.rows)}
            for state in (State.FAILED, State.RETRYING)
            for group in largest_groups(failure_groups(reader, overview, state), MOST_SHOWN)
        ]
        keys, total = blocked_keys(reader, MOST_SHOWN)
    return {
        "database": overview.database,
        "destinations": [_destination(backlog) for backlog in overview.backlogs],
        "errors": errors,
        **_figures(blocked_keys=total),
        "blocked": [
            {
                "key": head.replace_key or head.key,
                **({"tenant": head.tenant} if head.tenant else {}),
                "destination": head.destination,
                "message_id": head.message_id,
                "state": detailed_state(head, head.seen_at).value,
                **_figures(behind=behind),
            }
            for head, behind in keys
        ],
    }


def _destination(backlog: Backlog) -> dict[str, Any]:
    age = backlog.oldest_due_age
    return {
        "destination": backlog.destination,
        "known": backlog.known,
        **_figures(**{state.value: backlog.counts[state] for state in COUNTED_STATES}),
        "oldest_due_seconds": None if age is None else age.total_seconds(),
        "down_since": backlog.down_since,
        "untried_outage_since": backlog.untried_outage_since,
        "outage": backlog.last_error.partition("\n")[0] if backlog.down_since or backlog.untried_outage_since else None,
    }


def _figures(**counts: Count) -> dict[str, Any]:
    """Plain numbers, and the names of those at which counting stopped."""
    capped = [name for name, count in counts.items() if count and count.capped]
    return {name: count.value for name, count in counts.items()} | {"capped": capped}


def _shown(figures: dict[str, Any], name: str) -> Count:
    return Count(figures[name], name in figures["capped"])
