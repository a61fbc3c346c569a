from django.db.models import Q

from ... import operations
from ...models import OutboxMessageQuerySet
from ...operations.selection import Selection
from ...store.states import State
from ..repairing import ChosenRowsCommand


class Command(ChosenRowsCommand):
    help = (
        "Delete undelivered rows for good, and let the rows behind them go on. Asks first. Without --state it takes"
        " failed rows only, but a message named by id that has no failed row loses its waiting ones."
    )
    action = operations.discard

    def narrow(self, rows: OutboxMessageQuerySet, filters: Selection) -> OutboxMessageQuerySet:
        if self.listed("state"):
            return rows
        if filters.ids:
            # An event's other receivers keep their rows.
            with_failures = set(rows.failed().values_list("message_id", flat=True))
            return rows.filter(State.FAILED.condition() | ~Q(message_id__in=with_failures))
        if rows.pending().exists():
            self.warn("Pending rows match too, and stay. To discard them, add --state pending or --state all.")
        return rows.failed()
