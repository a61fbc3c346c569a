import sys
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from django.core.management.base import CommandError, CommandParser

from ...models import IdempotencyRecord
from ...models.fields import UTCNow
from ...operations import parse_time
from ...operations.actions import patiently
from ...registry import get_catalog
from ...schema import MAX_SECONDS, NO_RECEIVER, Phase
from ...store import Store, stats
from ...store.prune import Expired
from ...store.retention import Pruner, expired_rows
from ..filters import read_destinations
from ..output import OperatorCommand, add_change_arguments, counted, table


class Group(NamedTuple):
    database: str
    # None stands for the idempotency keys.
    destination: str | None
    # The rows stay as the memory of duplicates, and lose their contents.
    emptied: bool = False


Tally = Counter[Group]


class Command(OperatorCommand):
    help = "Delete delivered rows that are past their retention, and expired idempotency keys, as a dispatcher does."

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
        stores = [Store.using(alias) for alias in self.migrated_aliases()]
        named = read_destinations(self.listed("destination"), [store.connection.alias for store in stores])
        kinds = expired_rows(get_catalog(), named or None, self._age())
        tally = sum((_prune(store, kinds, with_keys=not named, dry_run=True) for store in stores), Counter())
        if tally and not options["dry_run"]:
            # By the retention alone, it deletes what a dispatcher would, so cron needs no --noinput.
            if sys.stdin.isatty() or options["older_than"] is not None:
                self.confirm(_lines(tally), f"This deletes {counted(tally.total())} for good.")
            with self.progress(tally.total()) as advance:
                tally = sum((_prune(store, kinds, with_keys=not named, advance=advance) for store in stores), Counter())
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
            if group.destination and not group.emptied
        ]
        keys = sum(count for group, count in tally.items() if group.destination is None)
        payloads = sum(count for group, count in tally.items() if group.emptied)
        dry_run, rows = self.options["dry_run"], tally.total() - keys - payloads
        self.emit(
            {
                "action": "prune",
                "dry_run": dry_run,
                "count": rows,
                "groups": groups,
                "payloads": payloads,
                "idempotency_keys": keys,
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
    kinds: list[Expired],
    *,
    with_keys: bool,
    dry_run: bool = False,
    advance: Callable[[int], object] = lambda count: None,
) -> Tally:
    alias = store.connection.alias
    tally: Tally = Counter()

    def prune_messages(kind: Expired) -> None:
        for batch in Pruner([kind], store.lend).messages(dry_run=dry_run):
            tally[Group(alias, kind.destination)] += batch.deleted
            tally[Group(alias, kind.destination, emptied=True)] += batch.emptied
            advance(batch.deleted + batch.emptied)

    def prune_keys() -> None:
        for count in Pruner([], store.lend).idempotency_keys():
            tally[Group(alias, None)] += count
            advance(count)

    for kind in kinds:
        patiently(store, partial(prune_messages, kind))
    if with_keys and dry_run:
        tally[Group(alias, None)] = IdempotencyRecord.objects.using(alias).filter(expires_at__lte=UTCNow()).count()
    elif with_keys:
        patiently(store, prune_keys)
    return tally


def _unknown(store: Store) -> set[str]:
    with stats.reading(store):
        return set(stats.destinations_in(store, Phase.DELIVERED)) - {*get_catalog().destinations, NO_RECEIVER}


def _lines(tally: Tally) -> list[str]:
    rows = [
        (f"{count:,}", alias, f"{name} (only the payloads)" if emptied else name or "(idempotency keys)")
        for (alias, name, emptied), count in tally.items()
    ]
    return table(["ROWS", "DATABASE", "DESTINATION"], rows, indent="  ") if rows else []
