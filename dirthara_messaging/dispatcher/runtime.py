"""What all threads of one dispatcher share."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from django.db import connections

from ..registry import Catalog
from .trials import Trials


@dataclass
class Runtime:
    catalog: Catalog
    worker_id: str
    once: bool
    stopping: threading.Event = field(default_factory=threading.Event)
    # Set when the workers have ended. Until then their leases are renewed.
    finished: threading.Event = field(default_factory=threading.Event)
    # Wakes the supervisor. A SimpleQueue is safe to use from a signal handler.
    wake_up: SimpleQueue[None] = field(default_factory=SimpleQueue)
    trials: Trials = field(default_factory=Trials)
    # "delivered", "retried", "failed", and "progress", which grows with any work at all.
    totals: Counter[str] = field(default_factory=Counter)
    fatal: BaseException | None = None
    _totals_lock: threading.Lock = field(default_factory=threading.Lock)

    def count(self, **amounts: int) -> None:
        with self._totals_lock:
            self.totals.update(amounts)

    def fail(self, error: BaseException) -> None:
        self.fatal = self.fatal or error
        self.wake_up.put(None)

    def spawn(self, name: str, target: Callable[[], None]) -> threading.Thread:
        """A thread whose death ends the process, which would otherwise look alive and serve nothing."""

        def run() -> None:
            try:
                target()
            except BaseException as error:
                self.fail(error)
            finally:
                connections.close_all()

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread
