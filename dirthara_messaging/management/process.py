"""A long-running command's process: its signals, the children that user code forks, and its end."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db.backends.signals import connection_created

from ..store import forks

logger = logging.getLogger("dirthara_messaging")

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# While a command runs: the handlers that it replaced.
_replaced: dict[signal.Signals, Any] = {}
_forking = threading.local()


@contextmanager
def stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGTERM and Ctrl-C, in this process but not in its children."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _replaced.update({number: signal.signal(number, lambda *_: stop()) for number in _STOP_SIGNALS})
    try:
        yield
    finally:
        _restore_handlers()


@contextmanager
def keep_connections_from_children() -> Iterator[None]:
    def protect(connection: Any, **_: object) -> None:
        forks.protected.add(connection)

    connection_created.connect(protect)
    try:
        yield
    finally:
        connection_created.disconnect(protect)


def exit_within(seconds: float, code: int) -> None:
    """Python's own exit waits for each thread and child that user code has started, for ever if need be."""

    def force() -> None:
        children = multiprocessing.active_children()
        threads = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
        logger.warning("Exiting without waiting longer for: %r", [each.name for each in threads + children])
        for child in children:
            child.kill()
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(code)

    timer = threading.Timer(seconds, force)
    timer.daemon = True
    timer.start()


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _block_signals() -> None:
    # Or a child that is terminated at once would still run our handler, and live on.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS if _replaced else ())


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_child() -> None:
    _restore_handlers()
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_start_child)
