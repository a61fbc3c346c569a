"""What the commands that run an action share: count, ask, act, report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any
from uuid import UUID

from django.core.management.base import CommandError, CommandParser

from ..models import OutboxMessageQuerySet
from ..operations.actions import MOST_NAMED, Action
from ..operations.batches import Row
from ..operations.history import Actor
from ..operations.on_failed import Refusal
from ..operations.selection import Selection
from .filters import add_filter_arguments, read_filters, visible_rows
from .output import NEEDS_ATTENTION, OperatorCommand, add_change_arguments, counted, table

# (database, destination, name) -> rows
Tally = Counter[tuple[str, str, str]]


class Result:
    """The rows that were changed, or would be, and the named ids that are not among them."""

    def __init__(self, filters: Selection) -> None:
        self.tally: Tally = Counter()
        self.missed = set(filters.ids)

    def add(self, alias: str, *rows: Row) -> None:
        for row in rows:
            self.tally[alias, row.destination, row.name] += 1
            self.missed.discard(row.message_id)


class RepairCommand(OperatorCommand):
    action: Action
    # What to try for an id that the action did not take.
    hint = ""
    # The reason for each named id that the action refuses.
    refused: Mapping[str, str] = {}
    runs_in_tenant_schema = True

    @property
    def verb(self) -> str:
        return self.action.name.replace("_", " ")

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        add_change_arguments(parser)
        add_filter_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        aliases = self.migrated_aliases()
        filters = self.filters(aliases)
        chosen = {alias: self.narrow(filters.apply(visible_rows(alias)), filters) for alias in aliases}
        if filters.ids:
            self.action = self.action.forced()
        spared = sum(map(self.action.count_spared, chosen.values()))
        if spared:
            self.warn(f"Passing over {counted(spared)}. {self.action.caution} To {self.verb} one, name its id.")
        refusals = {alias: list(self.action.refusals(rows)) for alias, rows in chosen.items()}
        self._note_refusals(list(chain.from_iterable(refusals.values())), filters)
        refused = {(alias, refusal.row) for alias, some in refusals.items() for refusal in some}
        expected, ids = Result(filters), {alias: set[int]() for alias in aliases}
        fitting = (
            (alias, row)
            for alias, rows in chosen.items()
            for row in chain.from_iterable(self.action.pages(rows))
            if (alias, row) not in refused
        )
        for alias, row in islice(fitting, options.get("limit")):
            ids[alias].add(row.id)
            expected.add(alias, row)
        if options["dry_run"] or not expected.tally:
            self.report(expected, aliases, passed_over=spared)
            return
        self.ask(expected.tally)
        done = Result(filters)
        with self.progress(expected.tally.total()) as advance:
            for alias, rows in chosen.items():

                def note(batch: list[Row], alias: str = alias) -> None:
                    done.add(alias, *batch)
                    advance(len(batch))

                self.action.run(rows, Actor.of_process("command"), counted=ids[alias], on_batch=note)
        self.report(done, aliases, passed_over=spared)

    def _note_refusals(self, refusals: list[Refusal], filters: Selection) -> None:
        if filters.ids:
            self.refused = {str(refusal.row.message_id): refusal.reason for refusal in refusals}
            return
        self.warn(*map(str, refusals[:MOST_NAMED]))
        if len(refusals) > MOST_NAMED:
            self.warn(f"The same goes for {len(refusals) - MOST_NAMED:,} more.")

    def filters(self, aliases: list[str]) -> Selection:
        return read_filters(self, aliases)

    def narrow(self, rows: OutboxMessageQuerySet, filters: Selection) -> OutboxMessageQuerySet:
        return rows

    def ask(self, expected: Tally) -> None:
        """Raises unless the answer is yes."""
        if self.action.warning:
            does = "deletes" if self.action.deletes else "sends"
            self.confirm(tally_lines(expected), f"This {does} {counted(expected.total())}. {self.action.warning}")

    def report(self, result: Result, aliases: list[str], notes: Sequence[str] = (), **more: object) -> None:
        """`notes` go into the text. `more` goes into the JSON, if it is not zero."""
        dry_run, done = self.options["dry_run"], result.tally
        left = {**self._explain(aliases, sorted(result.missed)), **self.refused}
        groups = [
            {"database": database, "destination": destination, "name": name, "count": count}
            for (database, destination, name), count in sorted(done.items())
        ]
        document = {"action": self.verb, "dry_run": dry_run, "count": done.total(), "groups": groups, "left": left}
        self.emit(document | {name: value for name, value in more.items() if value != 0})
        if self.options["verbosity"]:
            self.say(f"{f'Would {self.verb}' if dry_run else self.action.past} {counted(done.total())}.")
            self.say(*tally_lines(done), *notes)
        if left:
            self.warn(*(f"{message_id}: {reason}" for message_id, reason in left.items()))
            raise CommandError(
                f"{counted(len(left), 'id')} could not be {self.action.past.lower()}. {self.action.rule}{self.hint}",
                returncode=NEEDS_ATTENTION,
            )

    def _explain(self, aliases: list[str], ids: list[UUID]) -> dict[str, str]:
        places: dict[UUID, list[str]] = {message_id: [] for message_id in ids}
        for alias in aliases:
            rows = visible_rows(alias).filter(message_id__in=ids)
            for row in rows.only("message_id", "destination", "phase", "lease_token", "erased_at"):
                places[row.message_id].append(f'{"erased" if row.erased_at else row.state} at "{row.destination}"')
        return {str(message_id): ", ".join(found) or "no such message" for message_id, found in places.items()}


class ChosenRowsCommand(RepairCommand):
    """Refuses to run without an id, a filter or --all."""

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("ids", metavar="ID", nargs="*", help="Message ids.")
        parser.add_argument("--all", action="store_true", help="Go ahead without an id or a filter.")
        super().add_arguments(parser)

    def filters(self, aliases: list[str]) -> Selection:
        filters = super().filters(aliases)
        if not filters and not self.options["all"] and not self.options.get("to") and not self.options.get("state"):
            raise CommandError(f"Say what to {self.verb}: message ids, a filter such as --destination, or --all.")
        return filters


def tally_lines(tally: Tally) -> list[str]:
    rows = [(f"{count:,}", *group) for group, count in sorted(tally.items())]
    return table(["ROWS", "DATABASE", "DESTINATION", "NAME"], rows, indent="  ") if rows else []
