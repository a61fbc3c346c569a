"""What outbox_retry, outbox_discard, outbox_replay and outbox_recover_stale share: choose, ask, act, report."""

from collections import Counter
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from django.core.management.base import CommandError, CommandParser
from django.db.models import Count, Max

from ..models import OutboxMessage, OutboxMessageQuerySet
from ..operations import Action, Filters, Row
from .filters import add_filter_arguments, read_filters
from .output import NEEDS_ATTENTION, OperatorCommand, add_change_arguments, counted, table

# (database, destination, name) -> rows
Tally = Counter[tuple[str, str, str]]


class RepairCommand(OperatorCommand):
    action: Action
    # As in "Would retry 3 rows", "Retried 3 rows" and "Only failed rows can be retried".
    verb: str
    past: str
    fits: str

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        add_change_arguments(parser)
        add_filter_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        aliases = self.migrated_aliases()
        self.repair(aliases, self.filters(aliases))

    def filters(self, aliases: list[str]) -> Filters:
        return read_filters(self, aliases)

    def narrow(self, rows: OutboxMessageQuerySet, filters: Filters) -> OutboxMessageQuerySet:
        return rows

    def ask(self, foreseen: Tally) -> None:
        """Raise to change nothing."""

    def repair(self, aliases: list[str], filters: Filters, limit: int | None = None) -> None:
        chosen = {alias: self.narrow(filters.apply(_rows_so_far(alias)), filters) for alias in aliases}
        foreseen = self._foresee(chosen)
        dry_run = self.options["dry_run"]
        if foreseen and not dry_run:
            self.ask(foreseen)
        done: Tally = Counter()
        missed = set(filters.ids)
        expected = foreseen.total() if limit is None else min(foreseen.total(), limit)
        with self.progress(expected) as advance:
            for alias, rows in chosen.items():

                def note(batch: list[Row], alias: str = alias) -> None:
                    done.update((alias, row.destination, row.name) for row in batch)
                    missed.difference_update(row.message_id for row in batch)
                    advance(len(batch))

                matching = filters.apply(OutboxMessage.objects.using(alias))
                left = limit and limit - done.total()
                self.action(rows, dry_run=dry_run, on_batch=note, limit=left, matching=matching)
        self.report(done, aliases, missed)

    def report(self, done: Tally, aliases: list[str], missed: set[UUID]) -> None:
        dry_run, left = self.options["dry_run"], self._explain(aliases, sorted(missed))
        groups = [
            {"database": database, "destination": destination, "name": name, "count": count}
            for (database, destination, name), count in sorted(done.items())
        ]
        self.emit({"action": self.verb, "dry_run": dry_run, "count": done.total(), "groups": groups, "left": left})
        if self.options["verbosity"]:
            self.say(f"{f'Would {self.verb}' if dry_run else self.past.capitalize()} {counted(done.total())}.")
            self.say(*tally_lines(done))
        if left:
            self.warn(*(f"{message_id}: {reason}" for message_id, reason in left.items()))
            raise CommandError(
                f"{counted(len(left), 'id')} could not be {self.past}. That takes {self.fits}.",
                returncode=NEEDS_ATTENTION,
            )

    def _foresee(self, chosen: Mapping[str, OutboxMessageQuerySet]) -> Tally:
        tally: Tally = Counter()
        for alias, rows in chosen.items():
            groups = self.action.fitting(rows).values_list("destination", "name").annotate(rows=Count("*"))
            tally.update({(alias, destination, name): count for destination, name, count in groups})
        return tally

    def _explain(self, aliases: list[str], ids: list[UUID]) -> dict[str, str]:
        places: dict[UUID, list[str]] = {message_id: [] for message_id in ids}
        for alias in aliases:
            rows = OutboxMessage.objects.using(alias).filter(message_id__in=ids)
            for row in rows.only("message_id", "destination", "phase", "lease_token"):
                places[row.message_id].append(f'{row.state} at "{row.destination}"')
        return {str(message_id): ", ".join(found) or "no such message" for message_id, found in places.items()}


class ChosenRowsCommand(RepairCommand):
    """Acts on nothing until told on what."""

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("ids", metavar="ID", nargs="*", help="Message ids.")
        parser.add_argument("--all", action="store_true", help="Go ahead without an id or a filter.")
        super().add_arguments(parser)

    def filters(self, aliases: list[str]) -> Filters:
        filters = super().filters(aliases)
        if not filters and not self.options["all"] and not self.options.get("to") and not self.options.get("state"):
            raise CommandError(f"Say what to {self.verb}: message ids, a filter such as --destination, or --all.")
        return filters


def tally_lines(tally: Tally) -> list[str]:
    rows = [(f"{count:,}", *group) for group, count in sorted(tally.items())]
    return table(["ROWS", "DATABASE", "DESTINATION", "NAME"], rows, indent="  ") if rows else []


def _rows_so_far(alias: str) -> OutboxMessageQuerySet:
    """What is published while a person reads the question is no part of the answer."""
    rows = OutboxMessage.objects.using(alias)
    return rows.filter(id__lte=rows.aggregate(newest=Max("id"))["newest"] or 0)
