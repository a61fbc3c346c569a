from django.core.management.base import CommandParser
from django.db.models import Q

from ... import operations
from ...models import OutboxMessageQuerySet
from ...operations import Filters
from ...schema import Phase
from ..filters import read_state
from ..repairing import ChosenRowsCommand

STATES = ("failed", "pending", "processing", "all")


class Command(ChosenRowsCommand):
    help = "Delete undelivered rows for good, and let the rows behind them go on. Asks first."
    action = operations.discard

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--state",
            action="append",
            metavar="STATE",
            help="failed, pending, processing (stale claims only) or all. Repeatable."
            " Default: failed; a message named by id that has no failed row loses its waiting ones.",
        )

    def narrow(self, rows: OutboxMessageQuerySet, filters: Filters) -> OutboxMessageQuerySet:
        if typed := [read_state(text, STATES) for text in self.listed("state")]:
            return Filters(states=[state for (state,) in typed]).apply(rows) if all(typed) else rows
        if filters.ids:
            # An event's other receivers keep their rows.
            with_failures = set(rows.failed().values_list("message_id", flat=True))
            return rows.filter(Q(phase=Phase.FAILED) | ~Q(message_id__in=with_failures))
        if rows.pending().exists():
            self.warn("Pending rows match too, and stay. To discard them, add --state pending or --state all.")
        return rows.failed()
