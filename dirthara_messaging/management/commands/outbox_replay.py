import sys
from dataclasses import replace
from typing import Any

from django.core.management.base import CommandError, CommandParser

from ... import operations
from ...models import OutboxMessageQuerySet
from ...operations.backfill import Backfill
from ...operations.history import Actor
from ...operations.parsing import find_destination
from ...operations.selection import Selection
from ...registry import get_catalog
from ...schema import NO_RECEIVER
from ..filters import visible_rows
from ..output import counted
from ..repairing import ChosenRowsCommand, Result, Tally, tally_lines


class Command(ChosenRowsCommand):
    help = "Send kept, delivered rows again under the same id, or give kept events to a receiver that lacks them."
    action = operations.replay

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
            help="With --to, include events older than the receiver's retention. It may receive some twice.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        if options["to"] is not None:
            self._give(self.migrated_aliases(), options["to"])
        elif options["past_retention"]:
            raise CommandError("--past-retention goes with --to.")
        else:
            super().handle(*args, **options)

    def narrow(self, rows: OutboxMessageQuerySet, filters: Selection) -> OutboxMessageQuerySet:
        if rows.delivered().filter(destination=NO_RECEIVER).exists():
            self.warn("Events that had no receiver match too, and stay. To give them to one, use --to.")
        # Another deployment may still serve a destination that these settings lack. Naming it says so.
        self.action = replace(operations.replay, also_at=tuple(set(filters.destinations) - {NO_RECEIVER}))
        return rows

    def ask(self, expected: Tally) -> None:
        if not sys.stdin.isatty():
            return
        if self.options["to"]:
            self.confirm(tally_lines(expected), f"This sends {counted(expected.total())}, and their handlers run.")
        else:
            super().ask(expected)

    def _give(self, aliases: list[str], to: str) -> None:
        destinations = get_catalog().destinations
        receiver = destinations[find_destination(to, destinations)]
        filters = self.filters(aliases)
        backfills = {alias: Backfill(filters.apply(visible_rows(alias)), receiver) for alias in aliases}
        if not self.options["past_retention"] and (old := sum(each.count_too_old() for each in backfills.values())):
            raise CommandError(
                f'"{receiver.name}" may have had {counted(old, "event")} already: its rows of that age'
                " are pruned. If it is new or emptied, add --past-retention."
                " Otherwise leave them out with --published-since."
            )
        self.hint = " With --to, the id must be that of a kept event that the receiver lacks, and not erased."
        # Chosen before they are counted, so that no row is given that the question left out.
        chosen = {alias: backfill.choose() for alias, backfill in backfills.items()}
        result = Result(filters)
        for alias, backfill in backfills.items():
            result.tally.update({(alias, receiver.name, name): n for name, n in backfill.count_by_name().items()})
            if result.missed:
                result.missed.difference_update(backfill.lacking.values_list("message_id", flat=True))
        if result.tally and not self.options["dry_run"]:
            self.ask(result.tally)
            with self.progress(result.tally.total()) as advance:
                result.tally.clear()
                for alias, backfill in backfills.items():
                    for batch in backfill.run(chosen[alias], Actor.of_process("command")):
                        result.add(alias, *batch)
                        advance(len(batch))
        self.report(result, aliases)
