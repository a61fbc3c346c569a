"""What the long-running commands share: signals, visible logs, a heartbeat and a progress bar."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError, CommandParser
from tqdm import tqdm


def add_heartbeat_option(parser: CommandParser) -> None:
    parser.add_argument(
        "--heartbeat-file",
        type=Path,
        metavar="PATH",
        help="Touch this file several times a second while the process is alive, for a health check.",
    )


@contextmanager
def running(
    options: Mapping[str, Any], stop: Callable[[], None], done: Callable[[], int]
) -> Iterator[Callable[[], None]]:
    """Yield the function that the main loop calls on each tick."""
    heartbeat = options["heartbeat_file"] and Path(options["heartbeat_file"])
    with ExitStack() as stack:
        stack.enter_context(_stop_on_signals(stop))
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
def _stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGTERM and Ctrl-C."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
    previous = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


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
