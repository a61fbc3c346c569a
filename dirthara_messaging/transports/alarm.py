"""A deadline for blocking calls, kept by one thread. A Timer for each call would cost more than a quick call."""

import threading
import time
from collections.abc import Callable


class Alarm:
    """Calls `ring` when the moment that is set passes."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._moment: float | None = None
        self._watching = False
        self._lock = threading.Lock()

    def set(self, moment: float) -> None:
        """`moment` is on the monotonic clock."""
        with self._lock:
            self._moment = moment
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="alarm", daemon=True).start()

    def clear(self) -> None:
        with self._lock:
            self._moment = None

    def _watch(self) -> None:
        while True:
            with self._lock:
                if self._moment is None or (left := self._moment - time.monotonic()) <= 0:
                    if self._moment is not None:
                        self._ring()
                    self._watching = False
                    return
            # Short sleeps let the thread end soon after the last call.
            time.sleep(min(left, 0.2))
