from typing import Any

from django.core.management.base import CommandParser

from ...conf import values
from ...operations import history
from ...operations.parsing import parse_ids
from ..base import argument
from ..output import OperatorCommand, local_time, table


class Command(OperatorCommand):
    help = "List who retried, replayed, discarded, erased or recovered which rows, latest first."

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "limit",
            metavar="LIMIT",
            nargs="?",
            default=20,
            type=argument(values.whole(1, 1_000)),
            help="The most entries to list. An entry has up to 1,000 rows. Default: 20.",
        )
        parser.add_argument("--id", action="append", metavar="ID", help="Only this message. Repeatable.")
        parser.add_argument("--rows", action="store_true", help="Give each row a line, with its message id.")

    def handle(self, *args: Any, **options: Any) -> None:
        limit, ids = options["limit"], parse_ids(self.listed("id"))
        found = [
            (alias, entry) for alias in self.migrated_aliases() for entry in history.read(alias, limit, message_ids=ids)
        ]
        found = sorted(found, key=lambda each: each[1].at, reverse=True)[:limit]
        self.emit(
            [
                entry._asdict() | {"database": alias, "rows": [row._asdict() for row in entry.rows]}
                for alias, entry in found
            ]
        )
        by_row = options["rows"] or ids
        heading = ["TIME", "WHO", "VIA", "ACTION", "DATABASE", "DESTINATION"]
        heading += ["ROW", "MESSAGE ID", "NAME"] if by_row else ["ROWS"]
        lines = [
            (local_time(entry.at), entry.actor, entry.via, entry.action, alias, entry.destination, *rest)
            for alias, entry in found
            for rest in (entry.rows if by_row else [(f"{len(entry.rows):,}",)])
        ]
        self.say(*(table(heading, lines) if lines else ["No action is recorded."]))
