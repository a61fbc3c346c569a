from collections import Counter
from typing import Any
from uuid import UUID

from django.core.management.base import CommandError, CommandParser

from ...models import OutboxMessage
from ...operations import actions, erasing
from ...operations.actions import MOST_NAMED
from ...operations.batches import Row
from ...operations.contains import Contains
from ...operations.erasing import Erasure
from ...operations.history import Actor
from ..output import NEEDS_ATTENTION, counted
from ..repairing import RepairCommand, Result

# Each with its database.
Rows = list[tuple[str, Row]]


class Command(RepairCommand):
    help = (
        "Remove the payload, headers, keys and error text of rows for good. Undelivered rows are discarded."
        " Asks first, and needs an id, a filter or --contains."
    )
    action = actions.erase

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("ids", metavar="ID", nargs="*", help="Message ids.")
        parser.add_argument(
            "--contains",
            action="append",
            metavar="TEXT",
            help="Only rows with this text in their payload, headers, keys or error, in any letter case. Repeatable.",
        )
        super().add_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        contains = Contains(texts) if (texts := self.listed("contains")) else None
        aliases = self.migrated_aliases()
        if not (filters := self.filters(aliases)) and not contains:
            raise CommandError("Say what to erase: message ids, a filter such as --key or --tenant, or --contains.")
        erasures: dict[str, Erasure] = {}
        originals: dict[UUID, UUID] = {}
        with self.progress(None, changes_rows=False) as advance:
            for alias in aliases:
                rows, of_copies = erasing.select(filters, OutboxMessage.objects.using(alias))
                erasures[alias] = Erasure(rows, contains, advance)
                originals |= of_copies

        result = Result(filters)
        for alias, erasure in erasures.items():
            result.tally.update({(alias, *group): count for group, count in erasure.tally.items()})
            for row in erasure.remaining() if result.missed else ():
                result.missed -= {row.message_id, originals.get(row.message_id)}
        others = [(alias, row) for alias, erasure in erasures.items() for row in erasure.other_rows()]
        if others:
            text = "Not erasing %s of the same messages, which the filters leave out. To erase those, name their ids."
            self._name(others, text % counted(len(others), "other row"))
        outages = [name for erasure in erasures.values() for name, _ in erasure.outage_errors()]
        self.warn(*(f'The error of the last outage of "{name}" has the text, and is included.' for name in outages))

        if options["dry_run"]:
            skipped = [(alias, row) for alias, erasure in erasures.items() for row in erasure.leased()]
            result.tally -= Counter((alias, row.destination, row.name) for alias, row in skipped)
        else:
            if result.tally or outages:
                self.ask(result.tally)
            skipped = self._erase(erasures, result)
        if skipped:
            self._name(skipped, "These rows are in use, or have changed since they were counted:")
        self.report(result, aliases, skipped=_described(skipped), other_rows=_described(others), outages=outages)
        if skipped:
            raise CommandError(
                f"{counted(len(skipped))} could not be erased yet. Run this again when the dispatcher has finished.",
                returncode=NEEDS_ATTENTION,
            )

    def _erase(self, erasures: dict[str, Erasure], result: Result) -> Rows:
        """Return the rows that were skipped."""
        with self.progress(result.tally.total()) as advance:
            result.tally.clear()
            for alias, erasure in erasures.items():

                def note(batch: list[Row], alias: str = alias) -> None:
                    result.add(alias, *batch)
                    advance(len(batch))

                erasure.run(Actor.of_process("command"), note)
        return [(alias, row) for alias, erasure in erasures.items() for row in erasure.remaining()]

    def _name(self, rows: Rows, heading: str) -> None:
        self.warn(heading, *(f'  {row.message_id} at "{row.destination}"' for _, row in rows[:MOST_NAMED]))
        if len(rows) > MOST_NAMED:
            self.warn(f"  and {len(rows) - MOST_NAMED:,} more, which --json lists.")


def _described(rows: Rows) -> list[dict[str, object]]:
    return [{"database": alias, "destination": row.destination, "message_id": row.message_id} for alias, row in rows]
