"""What every command shares: one-line errors, arguments as people type them, and visible logs."""

import logging
import signal
import threading
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from django.core.management.base import BaseCommand, CommandError
from django.db import Error

from ..conf.values import Expected, Reader
from ..exceptions import MessagingError
from ..text import describe, printable

_T = TypeVar("_T")


class MessagingCommand(BaseCommand):
    def execute(self, *args: Any, **options: Any) -> str | None:
        try:
            return super().execute(*args, **options)
        except MessagingError as error:
            raise CommandError("\n".join(map(printable, str(error).splitlines()))) from error
        except Error as error:
            summary = describe(error).partition("\n")[0]
            raise CommandError(f"The database failed: {summary}") from error


def argument(read: Reader[_T]) -> Callable[[str], _T]:
    """An argparse type from one of the settings' readers."""

    def parse(text: str) -> _T:
        try:
            return read(text)
        except Expected as expected:
            raise ArgumentTypeError(f"{text!r} is not {expected}") from None

    return parse


@contextmanager
def stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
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
def visible_logs(verbosity: int) -> Iterator[None]:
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
