from django.core.management.base import CommandParser

from ... import operations
from ...conf import values
from ..base import argument
from ..repairing import RepairCommand


class Command(RepairCommand):
    help = "Make rows whose lease has ended pending again. A running dispatcher takes such rows over by itself."
    action = operations.recover

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "limit",
            metavar="LIMIT",
            nargs="?",
            type=argument(values.whole(1, 10**9)),
            help="The most rows to recover, oldest first. Default: all.",
        )
        super().add_arguments(parser)
