import sys
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.core.management.base import CommandError, CommandParser

from ...operations.batches import LOCK_TIMEOUT_SECONDS
from ...operations.parsing import parse_destinations, parse_time
from ...registry import get_catalog
from ...schema import ACTION_TABLE, IDEMPOTENCY_TABLE, MAX_SECONDS, NO_RECEIVER, Phase
from ...store import Store, stats
from ...store.conflicts import rerun_on_conflict
from ...store.prune import Expired, ExpiredRecords, clock, count_records
from ...store.retention import Pruner, expired_records, expired_rows
from ..output import OperatorCommand, add_change_arguments, counted, table

# The small tables, as the output names them. No destination has such a name.
KEYS, HISTORY = "(idempotency keys)", "(history entries)"
_LABELS = {IDEMPOTENCY_TABLE: KEYS, ACTION_TABLE: HISTORY}


class Group(NamedTuple):
    database: str
    destination: str
    # The rows lose their contents, but stay so that duplicates are recognised.
    emptied: bool = False


Tally = Counter[Group]


class Command(OperatorCommand):
    help = "Delete delivered rows, idempotency keys and history that are past their time, as a dispatcher does."

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        add_change_arguments(parser)
        parser.add_argument(
            "--destination",
            action="append",
            metavar="NAME",
            help="Only this destination, which may be one that the settings no longer have. Repeatable.",
        )
        parser.add_argument(
            "--older-than",
            metavar="TIME",
            help="In place of RETENTION_SECONDS: an age such as 12h or 30d, or a date. DEDUP_SECONDS still holds.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        stores = [Store.using(alias) for alias in self.migrated_aliases(fully=False)]
        named = parse_destinations(self.listed("destination"), [store.connection.alias for store in stores])
        kinds: list[Expired | ExpiredRecords] = [*expired_rows(get_catalog(), named or None, self._age())]
        kinds += [] if named else expired_records(get_catalog())
        # Ages count from this moment, so that what expires while a person reads the question stays.
        work = [(store, kind._replace(as_of=now)) for store in stores for now in [clock(store)] for kind in kinds]
        tally = sum((_prune(store, kind, dry_run=True) for store, kind in work), Counter())
        if tally and not options["dry_run"]:
            # By the retention alone, it deletes what a dispatcher would, so cron needs no --noinput.
            if sys.stdin.isatty() or options["older_than"] is not None:
                self.confirm(_lines(tally), f"This deletes {counted(tally.total())} for good.")
            with self.progress(tally.total()) as advance:
                tally = sum((_prune(store, kind, advance=advance) for store, kind in work), Counter())
        self._report(tally, [] if named else sorted({name for store in stores for name in _unknown(store)}))

    def _age(self) -> float | None:
        if self.options["older_than"] is None:
            return None
        moment = parse_time(str(self.options["older_than"]))
        seconds = (datetime.now(UTC) - moment).total_seconds()
        if not 0 <= seconds <= MAX_SECONDS:
            raise CommandError("--older-than takes a time in the last ten years. For all delivered rows, use 0s.")
        return seconds

    def _report(self, tally: Tally, unknown: list[str]) -> None:
        groups: list[dict[str, Any]] = [
            {"database": group.database, "destination": group.destination, "count": count}
            for group, count in tally.items()
            if group.destination not in (KEYS, HISTORY) and not group.emptied
        ]
        keys, entries = (sum(n for group, n in tally.items() if group.destination == name) for name in (KEYS, HISTORY))
        payloads = sum(count for group, count in tally.items() if group.emptied)
        dry_run, rows = self.options["dry_run"], tally.total() - keys - entries - payloads
        self.emit(
            {
                "action": "prune",
                "dry_run": dry_run,
                "count": rows,
                "groups": groups,
                "payloads": payloads,
                "idempotency_keys": keys,
                "history_entries": entries,
                "unknown_destinations": unknown,
            }
        )
        if self.options["verbosity"]:
            verb = "Would prune" if dry_run else "Pruned"
            self.say(f"{verb} {counted(rows)} and {counted(keys, 'idempotency key')}.", *_lines(tally))
        for name in unknown:
            self.warn(
                f'"{name}" has delivered rows, but no known retention. To prune them, name it with --destination.'
            )


def _prune(
    store: Store,
    kind: Expired | ExpiredRecords,
    *,
    dry_run: bool = False,
    advance: Callable[[int], object] = lambda count: None,
) -> Tally:
    alias = store.connection.alias
    tally: Tally = Counter()

    def prune() -> None:
        if isinstance(kind, Expired):
            for batch in Pruner([kind], store.lend).messages(dry_run=dry_run):
                tally[Group(alias, kind.destination)] += batch.deleted
                tally[Group(alias, kind.destination, emptied=True)] += batch.emptied
                advance(batch.deleted + batch.emptied)
        else:
            for count in [count_records(store, kind)] if dry_run else Pruner([], store.lend).records(kind):
                tally[Group(alias, _LABELS[kind.table])] += count
                advance(count)

    rerun_on_conflict(store.connection, prune, seconds=LOCK_TIMEOUT_SECONDS)
    return tally


def _unknown(store: Store) -> set[str]:
    with stats.reading(store):
        return set(stats.destinations_in(store, Phase.DELIVERED)) - {*get_catalog().destinations, NO_RECEIVER}


def _lines(tally: Tally) -> list[str]:
    rows = [
        (f"{count:,}", alias, f"{name} (only the payloads)" if emptied else name)
        for (alias, name, emptied), count in tally.items()
    ]
    return table(["ROWS", "DATABASE", "DESTINATION"], rows, indent="  ") if rows else []
