import sys
from collections import Counter
from typing import Any

from django.core.management.base import CommandError, CommandParser

from ... import operations
from ...models import OutboxMessage, OutboxMessageQuerySet
from ...operations import Filters
from ...operations.backfill import Backfill
from ...registry import get_catalog
from ...schema import NO_RECEIVER
from ..filters import find_destination
from ..output import counted
from ..repairing import ChosenRowsCommand, Tally, tally_lines


class Command(ChosenRowsCommand):
    help = "Send kept, delivered rows again under the same id, or give kept events to a receiver that lacks them."
    action = operations.replay
    verb, past, fits = (
        "replay",
        "replayed",
        "a delivered row with its payload at a known destination, or with --to an event that it lacks",
    )

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--to",
            metavar="DESTINATION",
            help="Give this projection or destination each kept event that it takes and has no row for, oldest first.",
        )
        parser.add_argument(
            "--past-retention",
            action="store_true",
            help="With --to, include events of an age at which the receiver's rows are pruned, which it may have had.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        aliases = self.migrated_aliases()
        if options["to"] is not None:
            self._give(aliases, options["to"])
        elif options["past_retention"]:
            raise CommandError("--past-retention goes with --to.")
        else:
            self.repair(aliases, self.filters(aliases))

    def narrow(self, rows: OutboxMessageQuerySet, filters: Filters) -> OutboxMessageQuerySet:
        if rows.delivered().filter(destination=NO_RECEIVER).exists():
            self.warn("Events that had no receiver match too, and stay. To give them to one, use --to.")
        # A row that is replayed to a removed destination would wait for ever, so that takes its name.
        return rows if filters.destinations else rows.filter(destination__in=list(get_catalog().destinations))

    def ask(self, foreseen: Tally) -> None:
        if sys.stdin.isatty():
            newer = "" if self.options["to"] else " Matching rows of the same keys that arrive meanwhile go again too."
            warning = f"This sends {counted(foreseen.total())}, and their handlers run.{newer}"
            self.confirm(tally_lines(foreseen), warning)

    def _give(self, aliases: list[str], to: str) -> None:
        destinations = get_catalog().destinations
        receiver = destinations[find_destination(to, destinations)]
        filters = self.filters(aliases)
        backfills = {alias: Backfill(filters.apply(OutboxMessage.objects.using(alias)), receiver) for alias in aliases}
        if not self.options["past_retention"] and (old := sum(each.count_doubtful() for each in backfills.values())):
            raise CommandError(
                f'"{receiver.name}" may have had {counted(old, "event")} already: its rows of that age'
                " are pruned. If it is new or emptied, add --past-retention."
                " Otherwise leave them out with --since."
            )
        tally: Tally = Counter()
        missed = set(filters.ids)
        for alias, backfill in backfills.items():
            tally.update({(alias, receiver.name, name): count for name, count in backfill.count_by_name().items()})
            if missed:
                missed.difference_update(backfill.lacking.values_list("message_id", flat=True))
        if tally and not self.options["dry_run"]:
            self.ask(tally)
            with self.progress(tally.total()) as advance:
                tally = Counter(
                    {
                        (alias, receiver.name, name): count
                        for alias, backfill in backfills.items()
                        for name, count in backfill.run(advance).items()
                    }
                )
        self.report(tally, aliases, missed)
