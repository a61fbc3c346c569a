import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.db import connections
from tqdm import tqdm

from ...conf.parse import POLICY
from ...outbox.consumer import Consumer
from ...registry import get_catalog
from ..base import MessagingCommand, argument, stop_on_signals, visible_logs
from .outbox_dispatch import _touch


class Command(MessagingCommand):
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
        add(
            "--heartbeat-file",
            type=Path,
            metavar="PATH",
            help="Touch this file several times a second while the consumer is alive, for a health check.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        consumer = Consumer(get_catalog(), options["source"], once=options["once"], batch_size=options["batch_size"])
        if connections[consumer.alias].in_atomic_block:
            raise CommandError("The consumer commits on a connection of its own. In a test, use TransactionTestCase.")
        verbose, totals, heartbeat = options["verbosity"] > 0, consumer.totals, options["heartbeat_file"]
        with ExitStack() as stack:
            stack.enter_context(stop_on_signals(consumer.request_stop))
            stack.enter_context(visible_logs(options["verbosity"]))
            if heartbeat:
                _touch(heartbeat := Path(heartbeat))
                stack.callback(heartbeat.unlink, missing_ok=True)
            if verbose:
                self.stdout.write(f"Consuming {consumer.source.name} into {consumer.alias}.")
                self.stdout.flush()
                stack.callback(
                    lambda: self.stdout.write(
                        f"Stored {totals['stored']}, repeated {totals['repeated']},"
                        f" ignored {totals['ignored']}, malformed {totals['malformed']}."
                    )
                )
            shown = verbose and options["once"] and sys.stderr.isatty()
            bar = stack.enter_context(tqdm(unit=" messages", delay=1, leave=False)) if shown else None

            def on_tick() -> None:
                if bar is not None:
                    bar.update(sum(list(totals.values())) - bar.n)
                if heartbeat:
                    _touch(heartbeat)

            consumer.run(on_tick)
