"""Two questions, kept apart: can this process work, and does the backlog need a person?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from django.db import Error
from django.utils.connection import ConnectionDoesNotExist

from ..destinations.local import UNKNOWN_NAME_REMEDY
from ..dispatcher.plan import is_allowed
from ..exceptions import ConfigurationError
from ..registry import Catalog, get_catalog
from ..store import Store
from ..store.databases import outbox_aliases
from ..store.states import State
from ..text import describe
from .overview import Backlog, Overview, read_overview
from .reader import reading


class Kind(StrEnum):
    PROCESS = "process"
    BACKLOG = "backlog"


class Check(NamedTuple):
    name: str
    kind: Kind
    # What a failure is reported as. Names and codes are public and stable.
    code: str


SETTINGS = Check("settings", Kind.PROCESS, "settings_invalid")
ENABLED = Check("enabled", Kind.PROCESS, "outbox_disabled")
TRANSPORTS = Check("transports", Kind.PROCESS, "transport_not_allowed")
DATABASE = Check("database", Kind.PROCESS, "database_unreachable")
MIGRATED = Check("migrated", Kind.PROCESS, "not_migrated")
OLDEST_DUE = Check("oldest_due", Kind.BACKLOG, "rows_overdue")
STALE_CLAIMS = Check("stale_claims", Kind.BACKLOG, "stale_claims")
FAILED_ROWS = Check("failed_rows", Kind.BACKLOG, "failed_rows")
RETRYING_ROWS = Check("retrying_rows", Kind.BACKLOG, "rows_keep_failing")
ROUTES = Check("routes", Kind.BACKLOG, "unknown_rows")
HELD_ROWS = Check("held_rows", Kind.BACKLOG, "stranded_rows")

BACKLOG_CHECKS = (OLDEST_DUE, STALE_CLAIMS, FAILED_ROWS, RETRYING_ROWS, ROUTES, HELD_ROWS)
CHECKS = (SETTINGS, ENABLED, TRANSPORTS, DATABASE, MIGRATED, *BACKLOG_CHECKS)


class Finding(NamedTuple):
    """Why a check failed, and what to do. For operators: the endpoint shows none of it."""

    check: Check
    detail: str
    database: str | None = None
    destination: str | None = None


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    # Checks that could not be made on some database.
    unchecked: set[Check] = field(default_factory=set)
    overviews: list[Overview] = field(default_factory=list)

    @property
    def can_work(self) -> bool:
        return all(finding.check.kind is not Kind.PROCESS for finding in self.findings)

    @property
    def is_ready(self) -> bool:
        return not self.findings and not self.unchecked

    @property
    def status(self) -> str:
        return "ok" if self.is_ready else "attention" if self.can_work else "unavailable"

    def outcome(self, check: Check) -> dict[str, str]:
        if any(finding.check == check for finding in self.findings):
            status, code = "failed", check.code
        else:
            status, code = ("unknown", "not_checked") if check in self.unchecked else ("ok", "ok")
        return {"kind": check.kind, "status": status, "code": code}


def check_readiness(databases: Sequence[str] = (), count_limit: int = 1) -> Report:
    """Every read stops at a limit. A higher `count_limit` gives fuller figures."""
    try:
        catalog = get_catalog()
        stores = [Store.using(alias) for alias in databases or outbox_aliases()]
    except (ConfigurationError, ConnectionDoesNotExist) as error:
        return Report([Finding(SETTINGS, str(error))], set(CHECKS))
    report = Report(list(_judge_settings(catalog)))
    limits = catalog.settings.readiness
    for store in stores:
        if overview := _read(store, max(count_limit, (limits.max_failed or 0) + 1), report):
            report.overviews.append(overview)
            report.findings += [
                Finding(check, detail, overview.database, backlog.destination)
                for backlog in overview.backlogs
                for check, detail in judge_backlog(backlog)
            ]
        else:
            report.unchecked.update(BACKLOG_CHECKS)
    return report


def _judge_settings(catalog: Catalog) -> Iterator[Finding]:
    if not catalog.settings.enabled:
        yield Finding(ENABLED, 'The outbox is off, so publishing raises. Set DIRTHARA_MESSAGING["ENABLED"] to True.')
    for destination in catalog.destinations.values():
        if not is_allowed(catalog, destination):
            detail = (
                f'The transport "log" drops messages, and ENVIRONMENT is "{catalog.settings.environment}".'
                " Use a real transport."
            )
            yield Finding(TRANSPORTS, detail, destination=destination.name)


def _read(store: Store, limit: int, report: Report) -> Overview | None:
    alias = store.connection.alias
    try:
        with reading(alias) as reader:
            return read_overview(reader, limit)
    except Error as error:
        if store.dialect.is_missing_table(error):
            report.findings.append(Finding(MIGRATED, str(store.not_migrated()), alias))
        # A database that answers "busy" is there, and must not take the site out of service.
        elif not store.dialect.is_conflict(error):
            report.findings.append(Finding(DATABASE, describe(error).partition("\n")[0], alias))
            report.unchecked.add(MIGRATED)
    return None


def judge_backlog(backlog: Backlog) -> Iterator[tuple[Check, str]]:
    """Each check that a destination fails, with the cause and the remedy. The admin's overview asks this too."""
    catalog = get_catalog()
    limits, counts = catalog.settings.readiness, backlog.counts
    destination = catalog.destinations.get(backlog.destination)
    if destination and destination.transport == "none":
        return
    age = backlog.oldest_due_age.total_seconds() if backlog.oldest_due_age else 0
    if not backlog.dispatched:
        remedy = "Deploy the code that has this destination, or discard its rows."
        yield ROUTES, f"This process has no transport or handler for these rows. {remedy}"
    elif counts[State.UNHANDLED]:
        rows = f"{counts[State.UNHANDLED]}, as {', '.join(backlog.unhandled_names)}"
        yield ROUTES, f"Rows under a name or version that this process does not know: {rows}. {UNKNOWN_NAME_REMEDY}"
    if backlog.dispatched and limits.max_due_seconds is not None and age > limits.max_due_seconds:
        cause = "The destination is down." if backlog.down_since else "Is outbox_dispatch running, and keeping up?"
        yield (
            OLDEST_DUE,
            f"A due row has waited {age:,.0f} s, over MAX_DUE_SECONDS ({limits.max_due_seconds:g}). {cause}",
        )
    if counts[State.STALE]:
        remedy = "Start outbox_dispatch, or run outbox_recover_stale."
        yield STALE_CLAIMS, f"Rows whose dispatcher let its lease end: {counts[State.STALE]}. {remedy}"
    if backlog.has_stranded_rows:
        yield HELD_ROWS, "Rows are held behind a row that is gone. Start outbox_dispatch, which wakes them."
    if limits.max_failed is not None and counts[State.FAILED].value > limits.max_failed:
        remedy = (
            "Fix the cause and run outbox_retry, or run outbox_discard."
            " Unless given its id, outbox_retry passes over a row that was given to its on_failed."
        )
        yield FAILED_ROWS, f"Failed rows: {counts[State.FAILED]}. {remedy}"
    if backlog.keep_failing:
        rows = f"Retrying rows with more attempts than MAX_ATTEMPTS ({limits.max_attempts}): {backlog.keep_failing}"
        yield RETRYING_ROWS, f"{rows}. Fix the cause, then wait or run outbox_retry --send-now --state retrying."
