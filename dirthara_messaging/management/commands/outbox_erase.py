from collections import Counter
from itertools import islice
from typing import Any
from uuid import UUID

from django.core.management.base import CommandError, CommandParser

from ...context.schemas import active_schema
from ...operations import actions, erasing
from ...operations.actions import MOST_NAMED
from ...operations.batches import Row
from ...operations.contains import Contains
from ...operations.erasing import Erasure
from ...operations.history import Actor
from ...operations.selection import Selection
from ...operations.stored_results import StoredResults
from ..filters import visible_rows
from ..output import NEEDS_ATTENTION, counted
from ..repairing import RepairCommand, Result, tally_lines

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
            help="Only rows with this text in their payload, headers, keys or error, in any letter case."
            " Spaces count. Repeatable.",
        )
        parser.add_argument(
            "--stored-results",
            action="store_true",
            help="Also erase idempotent commands' stored results that have the text, of every tenant. Their keys stay.",
        )
        super().add_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        contains = Contains(texts) if (texts := self.listed("contains")) else None
        aliases = self.migrated_aliases()
        if not (filters := self.filters(aliases)) and not contains:
            raise CommandError("Say what to erase: message ids, a filter such as --key or --tenant, or --contains.")
        self._check_texts(contains)
        self._note_unknown_tenants(filters, aliases)
        erasures: dict[str, Erasure] = {}
        originals: dict[UUID, UUID] = {}
        with self.progress(None, changes_rows=False) as advance:
            for alias in aliases:
                rows, of_copies = erasing.select(filters, visible_rows(alias))
                erasures[alias] = Erasure(rows, contains, advance, tenant=active_schema())
                originals |= of_copies
            results = [] if active_schema() else [StoredResults(alias, contains) for alias in aliases]

        result = Result(filters)
        for alias, erasure in erasures.items():
            result.tally.update({(alias, *group): count for group, count in erasure.tally.items()})
            for row in erasure.remaining() if result.missed else ():
                result.missed -= {row.message_id, originals.get(row.message_id)}
        others = [(alias, row) for alias, erasure in erasures.items() for row in erasure.other_rows()]
        if others:
            text = "Not erasing %s of the same messages, which the filters leave out. To erase those, name their ids."
            self._name(others, text % counted(len(others), "other row"))
        if contains and active_schema():
            self.warn(
                "Not searching stored results or outages, which name no tenant. For those, use the public schema."
            )
        outages = [name for erasure in erasures.values() for name, _ in erasure.outage_errors()]
        self.warn(*(f'The error of the last outage of "{name}" has the text, and is included.' for name in outages))
        stored = sum(map(len, results))
        takes_results = self._note_stored_results(stored)
        first = list(islice(((alias, row) for alias, each in erasures.items() for row in each.remaining()), MOST_NAMED))
        tenants = sum((erasure.tenants() for erasure in erasures.values()), Counter[str | None]())
        preview = _preview(first, tenants)

        if options["dry_run"]:
            skipped = [(alias, row) for alias, erasure in erasures.items() for row in erasure.leased()]
            result.tally -= Counter((alias, row.destination, row.name) for alias, row in skipped)
        else:
            if result.tally or outages or takes_results:
                what = counted(result.tally.total()) + (f" and {counted(stored, 'stored result')}" * takes_results)
                self.confirm([*tally_lines(result.tally), *preview], f"This erases {what}. {self.action.warning}")
            skipped = self._erase(erasures, result)
            if takes_results:
                stored = sum(each.erase() for each in results)
        if skipped:
            self._name(skipped, "These rows are in use, or have changed since they were counted:")
        notes = preview if options["dry_run"] else []
        if takes_results:
            notes.append(f"{'Would erase' if options['dry_run'] else 'Erased'} {counted(stored, 'stored result')}.")
        self.report(
            result,
            aliases,
            notes,
            skipped=_described(skipped),
            other_rows=_described(others),
            outages=outages,
            first_rows=_described(first),
            tenants=[{"tenant": tenant, "count": count} for tenant, count in tenants.most_common()],
            **{"stored_results_erased" if takes_results else "stored_results_left": stored},
        )
        if skipped:
            raise CommandError(
                f"{counted(len(skipped))} could not be erased yet. Run this again when the dispatcher has finished.",
                returncode=NEEDS_ATTENTION,
            )

    def _check_texts(self, contains: Contains | None) -> None:
        if self.options["stored_results"] and not contains:
            raise CommandError("Stored results are found only by their text. Add --contains.")
        if self.options["stored_results"] and active_schema():
            raise CommandError("Stored results name no tenant. For --stored-results, use the public schema.")
        if any(text != text.strip() for text in self.listed("error")):
            raise CommandError(
                "--error ignores spaces around its text, so it could erase more than you mean."
                " Remove them, or use --contains, which keeps them."
            )
        if contains and contains.has_outer_spaces:
            self.warn("The spaces around the text count. It is not found where a value begins or ends without them.")

    def _note_unknown_tenants(self, filters: Selection, aliases: list[str]) -> None:
        for tenant in filters.tenants:
            only = Selection(tenants=[tenant])
            if not any(only.apply(visible_rows(alias)).exists() for alias in aliases):
                self.warn(f'No row has the tenant "{tenant}". Letter case and spaces count.')

    def _note_stored_results(self, count: int) -> bool:
        """Return whether there are any to erase."""
        takes = bool(count and self.options["stored_results"])
        if count:
            outcome = "They are included." if takes else "They stay. To erase them too, add --stored-results."
            self.warn(f"Stored results of idempotent commands that have the text, of any tenant: {count:,}. {outcome}")
        return takes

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
        self.warn(heading, *_row_lines(rows))
        if len(rows) > MOST_NAMED:
            self.warn(f"  and {len(rows) - MOST_NAMED:,} more, which --json lists.")


def _row_lines(rows: Rows) -> list[str]:
    return [f'  {row.message_id} at "{row.destination}"' for _, row in rows[:MOST_NAMED]]


def _preview(first: Rows, tenants: Counter[str | None]) -> list[str]:
    lines = ["The first matches, which outbox_inspect --id ID shows:", *_row_lines(first)] if first else []
    if any(tenants):
        lines.append("Tenants:")
        for tenant, count in tenants.most_common(MOST_NAMED):
            name = "no tenant" if tenant is None else f'"{tenant}"'
            lines.append(f"  {name}: {counted(count)}")
        if len(tenants) > MOST_NAMED:
            lines.append(f"  and {len(tenants) - MOST_NAMED:,} more, which --json lists.")
    return lines


def _described(rows: Rows) -> list[dict[str, object]]:
    return [{"database": alias, "destination": row.destination, "message_id": row.message_id} for alias, row in rows]
