"""What the long-running commands share: signals, visible logs, a heartbeat, reloading and a progress bar."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.db import connections
from tqdm import tqdm

from ..dispatcher.supervisor import GRACE_SECONDS
from . import reloading, watcher
from .base import MessagingCommand
from .process import exit_within, keep_connections_from_children, stop_on_signals

# For atexit functions, such as an error tracker's last flush.
_LEAST_EXIT_SECONDS = 1.5


def add_service_options(parser: CommandParser) -> None:
    parser.add_argument(
        "--reload",
        action="store_true",
        help="For development: start again when the code changes, as runserver does.",
    )
    parser.add_argument(
        "--heartbeat-file",
        type=Path,
        metavar="PATH",
        help="Touch this file several times a second while the process is alive, for a health check.",
    )


class ServiceCommand(MessagingCommand):
    # How long after the request to stop, or after its own end, the process waits for what user code has started.
    grace = GRACE_SECONDS
    _exit_by: float | None = None
    # Whether the process was started for this command.
    _owns_process = False

    def run_from_argv(self, argv: list[str]) -> None:
        self._owns_process = argv[1:] == sys.argv[1:]
        code: object = 1
        try:
            super().run_from_argv(argv)
            code = 0
        except SystemExit as end:
            code = end.code or 0
            raise
        finally:
            if self._owns_process:
                left = self.grace if self._exit_by is None else self._exit_by - time.monotonic()
                limit_exit = partial(exit_within, max(left, _LEAST_EXIT_SECONDS))
                if watcher.current:
                    watcher.current.limit_exit = limit_exit
                else:
                    limit_exit(code if isinstance(code, int) else 1)

    def execute(self, *args: Any, **options: Any) -> str | None:
        if not options.get("reload") or watcher.current:
            return super().execute(*args, **options)
        if options["once"]:
            raise CommandError("--reload runs until it is stopped, and --once exits by itself. Leave one of them out.")
        if not self._owns_process:
            raise CommandError("--reload starts its command line again, so run it with manage.py, not call_command().")
        # The system checks are left to the child, which can wait for a fix.
        connections.close_all()
        sys.exit(reloading.run_until_stopped())

    @contextmanager
    def running(
        self, options: Mapping[str, Any], stop: Callable[[], None], done: Callable[[], int]
    ) -> Iterator[Callable[[], None]]:
        """Yield the function that the main loop calls on each tick."""

        def request_stop() -> None:
            self._exit_by = time.monotonic() + (self.grace if self._exit_by is None else 0)
            stop()

        heartbeat = options["heartbeat_file"] and Path(options["heartbeat_file"])
        with ExitStack() as stack:
            on_signal = watcher.current.serve(request_stop) if watcher.current else request_stop
            stack.enter_context(stop_on_signals(on_signal))
            stack.enter_context(keep_connections_from_children())
            stack.enter_context(_visible_logs(options["verbosity"]))
            shown = options["verbosity"] and options["once"] and sys.stderr.isatty()
            bar = stack.enter_context(tqdm(unit=" messages", delay=1, leave=False)) if shown else None

            def tick() -> None:
                if bar is not None:
                    bar.update(done() - bar.n)
                if heartbeat:
                    try:
                        heartbeat.touch()
                    except OSError as error:
                        raise CommandError(f"Cannot write the heartbeat file {heartbeat}: {error.strerror}.") from None

            tick()
            if heartbeat:
                stack.callback(heartbeat.unlink, missing_ok=True)
            yield tick


@contextmanager
def _visible_logs(verbosity: int) -> Iterator[None]:
    """Show the package's log on stderr, unless the project's LOGGING already sends it somewhere."""
    logger = logging.getLogger("dirthara_messaging")
    if logger.hasHandlers():
        yield
        return
    handler, level = logging.StreamHandler(), logger.level
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level or (logging.INFO if verbosity else logging.ERROR))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
