"""One event loop for the process's life, so that async handlers can share a client."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from typing import Any

from asgiref.sync import async_to_sync

from .. import compat

# By process id, since a fork leaves the loop's thread behind.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
# Called first in a handler's task, for what the task does not inherit from its thread.
prepare_task: ContextVar[Callable[[], None] | None] = ContextVar("dirthara_messaging_prepare_task", default=None)


def finish(result: Any) -> Any:
    """Run an `async def`'s result to its end. Its ORM calls come back to this thread and transaction."""
    if result is not None and inspect.isawaitable(result):
        with using_shared_loop():
            return async_to_sync(_wait_for)(result)
    return result


async def _wait_for(awaitable: Awaitable[Any]) -> Any:
    if prepare := prepare_task.get():
        prepare()
    return await awaitable


def using_shared_loop() -> AbstractContextManager[None]:
    """On this thread, async_to_sync() uses the process's loop and not a new one for each call."""
    return compat.async_to_sync_on(_shared_loop)


def _shared_loop() -> asyncio.AbstractEventLoop:
    if (loop := _loops.get(os.getpid())) is None:
        new = asyncio.new_event_loop()
        if (loop := _loops.setdefault(os.getpid(), new)) is new:
            threading.Thread(target=_run, args=[loop], name="messaging event loop", daemon=True).start()
        else:
            new.close()
    return loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    # One task's sys.exit() or loop.stop() must not stop the loop that other handlers are using.
    while not loop.is_closed():
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
