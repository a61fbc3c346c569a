from typing import Any

from django.core.management.base import CommandParser

from ... import operations
from ...models import OutboxMessageQuerySet
from ...operations.selection import Selection
from ...store.states import State
from ..repairing import ChosenRowsCommand


class Command(ChosenRowsCommand):
    help = "Make failed rows due again, with a fresh retry schedule. Each key keeps its order."
    action = operations.retry
    hint = " For a scheduled row, add --send-now."

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--send-now",
            action="store_true",
            help="In place of failed rows, take those that wait for a delay or for their next attempt.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        if options["send_now"]:
            self.action, self.hint = operations.send_now, ""
        super().handle(*args, **options)

    def narrow(self, rows: OutboxMessageQuerySet, filters: Selection) -> OutboxMessageQuerySet:
        if (
            not self.options["send_now"]
            and not filters.ids
            and operations.send_now.fitting(rows).filter(State.RETRYING.condition()).exists()
        ):
            self.warn("Rows that wait for their next attempt match too. For them, add --send-now --state retrying.")
        return rows
