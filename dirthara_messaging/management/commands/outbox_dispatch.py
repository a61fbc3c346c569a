from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.db import connections

from ... import compat
from ...conf import values
from ...conf.parse import POLICY, label
from ...dispatcher import Dispatcher
from ...dispatcher.supervisor import GRACE_SECONDS
from ...registry import Catalog, get_catalog
from .. import watcher
from ..base import argument
from ..service import ServiceCommand, add_service_options


class Command(ServiceCommand):
    help = "Deliver the outbox's messages until stopped by SIGTERM or Ctrl-C."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add(
            "batch_size",
            metavar="BATCH_SIZE",
            nargs="?",
            type=argument(POLICY["BATCH_SIZE"]),
            help="The most rows in one claim, in place of the setting.",
        )
        add(
            "worker_id",
            metavar="WORKER_ID",
            nargs="?",
            help="The name written on claimed rows. Default: host:pid.",
        )
        add(
            "--once",
            action="store_true",
            help="Deliver all that is due, then exit: with 0, or with 1 if a destination or database was down.",
        )
        add("--destination", action="append", metavar="NAME", help="Serve only this destination. Repeatable.")
        add("--database", action="append", metavar="ALIAS", help="Serve only this database. Repeatable.")
        add(
            "--grace",
            type=argument(values.seconds()),
            default=GRACE_SECONDS,
            metavar="SECONDS",
            help="How long a stop waits for sends that are under way. Default: %(default)s.",
        )
        add_service_options(parser)
        add(
            "--metrics-port",
            type=argument(values.whole(1, 65535)),
            metavar="PORT",
            help='Serve Prometheus metrics on this port. Needs the extra "prometheus".',
        )
        add(
            "--metrics-host",
            default="127.0.0.1",
            metavar="HOST",
            help="The address for --metrics-port. Default: %(default)s.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        self.grace = options["grace"]
        dispatcher = Dispatcher(
            _with_batch_size(get_catalog(), options["batch_size"]),
            destinations=_listed(options["destination"]),
            databases=_listed(options["database"]),
            worker_id=options["worker_id"],
            once=options["once"],
            grace=self.grace,
        )
        if any(compat.in_atomic_block(connections[alias]) for alias in dispatcher.aliases):
            raise CommandError(
                "The dispatcher cannot see rows of the open transaction."
                " In a TestCase use dirthara_messaging.testing.drain_outbox()."
            )
        verbose, totals, port = options["verbosity"] > 0, dispatcher.runtime.totals, options["metrics_port"]
        # The system checks may have connected, and that connection would count against MAX_CONNECTIONS.
        connections.close_all()
        ended = False
        try:
            with (
                _metrics(options["metrics_host"], port) if port else nullcontext(),
                self.running(options, dispatcher.request_stop, lambda: totals["delivered"]) as tick,
            ):
                if verbose:
                    self._introduce(dispatcher)
                dispatcher.run(tick)
            ended = True
        finally:
            if watcher.current:
                # As a supervisor would after SEND_TIMEOUT. One that settled nothing would only fail again.
                watcher.current.restart_at_once = bool(totals)
            # One that could not start has only its error to tell.
            if verbose and (ended or totals):
                self.stdout.write(
                    f"Delivered {totals['delivered']}, retried {totals['retried']}, failed {totals['failed']}."
                )
        if options["once"] and dispatcher.unreachable:
            raise CommandError(f"Down: {', '.join(dispatcher.unreachable)}. The rows wait, with no attempt spent.")

    def _introduce(self, dispatcher: Dispatcher) -> None:
        self.stdout.write(f"Dispatcher {dispatcher.runtime.worker_id} serves {', '.join(dispatcher.aliases)}:")
        for each in dispatcher.destinations:
            policy, transport = each.policy, label(each.settings.transport)
            self.stdout.write(
                f"  {each.name} ({transport}; batches of up to {policy.batch_size}, concurrency {policy.concurrency})"
            )
        if not dispatcher.destinations:
            self.stdout.write('  nothing: no handler or transport is in DIRTHARA_MESSAGING["ROUTES"] yet.')
        self.stdout.flush()


def _listed(value: str | list[str] | None) -> list[str]:
    """call_command() passes a lone name as it is."""
    return [value] if isinstance(value, str) else value or []


def _with_batch_size(catalog: Catalog, size: int | None) -> Catalog:
    if size is not None:
        catalog = copy(catalog)
        catalog.destinations = {
            name: replace(each, policy=replace(each.policy, batch_size=size))
            for name, each in catalog.destinations.items()
        }
    return catalog


def _metrics(host: str, port: int) -> Any:
    try:
        from ...prometheus import serve_metrics
    except ImportError:
        raise CommandError('--metrics-port needs dirthara-messaging installed with its extra "prometheus".') from None
    return serve_metrics(host, port)
