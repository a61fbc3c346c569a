from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.db import connections

from ... import compat
from ...conf.parse import POLICY
from ...inbox.consumer import Consumer
from ...registry import get_catalog
from ..base import argument
from ..service import ServiceCommand, add_service_options


class Command(ServiceCommand):
    help = "Store a source's messages as rows, for outbox_dispatch to handle, until stopped by SIGTERM or Ctrl-C."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("source", metavar="SOURCE", help='A name in DIRTHARA_MESSAGING["SOURCES"].')
        add(
            "--once",
            action="store_true",
            help="Store all that is waiting, then exit: with 0, or with 1 if the broker or database was down.",
        )
        add(
            "--batch-size",
            type=argument(POLICY["BATCH_SIZE"]),
            metavar="COUNT",
            help="The most messages in one transaction, in place of the setting BATCH_SIZE.",
        )
        add_service_options(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        consumer = Consumer(get_catalog(), options["source"], once=options["once"], batch_size=options["batch_size"])
        if compat.in_atomic_block(connections[consumer.alias]):
            raise CommandError("The consumer commits on a connection of its own. In a test, use TransactionTestCase.")
        say = self.stdout.write if options["verbosity"] else lambda text: None
        totals = consumer.totals
        try:
            with self.running(options, consumer.request_stop, lambda: sum(totals.copy().values())) as tick:
                say(f"Consuming {consumer.source.name} into {consumer.alias}.")
                self.stdout.flush()
                consumer.run(tick)
        finally:
            say(
                f"Stored {totals['stored']}, repeated {totals['repeated']},"
                f" ignored {totals['ignored']}, malformed {totals['malformed']}."
            )
