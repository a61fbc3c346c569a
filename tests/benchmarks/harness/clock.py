"""The one stopwatch. Under --profile it also profiles what it times, and nothing else."""

import cProfile
import os
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .arrivals import BenchmarkError

PROFILE_VARIABLE = "BENCHMARK_PROFILE"


class Stopwatch:
    """Only the package's own work has a `profile` name. Peers, floors and set-up have none."""

    def __init__(self, profile=None):
        self._profile = profile
        self._stack = ExitStack()

    def __enter__(self):
        if self._profile and (request := os.environ.get(PROFILE_VARIABLE)):
            tool, _, folder = request.partition(":")
            stem = Path(folder) / f"{self._profile}@{time.monotonic_ns()}"
            self._stack.enter_context(PROFILERS[tool](stem))
        self._started = time.perf_counter()
        return self

    def __exit__(self, *error):
        self.seconds = time.perf_counter() - self._started
        self._stack.close()


def seconds_each(action, items, profile=None):
    with Stopwatch(profile) as watch:
        for item in items:
            action(item)
    return watch.seconds / len(items)


class Flow:
    """The rate between the first and the last acknowledgement, which leaves out connecting and stopping."""

    def __init__(self):
        self._marks = []

    def mark(self, total, moment=None):
        """`total` messages are acknowledged by now."""
        self._marks.append((total, time.perf_counter() if moment is None else moment))

    @property
    def rate(self):
        (before, start), (after, end) = self._marks[0], self._marks[-1]
        if after == before:
            raise BenchmarkError("All messages went in one batch, which gives no rate.")
        return (after - before) / (end - start)


def wait_for(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"Waited {timeout} s for {what}.")
        time.sleep(0.05)


@contextmanager
def _cprofile(stem):
    with cProfile.Profile() as profile:
        yield
    profile.dump_stats(f"{stem}.pstats")


@contextmanager
def _py_spy(stem):
    # --idle keeps the time spent waiting for the database.
    options = ["--idle", "--nonblocking", "--rate=400", "--format=raw", f"--output={stem}.folded"]
    command = ["py-spy", "record", f"--pid={os.getpid()}", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        if not spy.stdout.readline():
            raise BenchmarkError("py-spy could not attach. It needs leave to trace processes; or use cprofile.")
        # It announces itself a moment before it can take Ctrl-C.
        time.sleep(0.2)
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            spy.communicate()


PROFILERS = {"py-spy": _py_spy, "cprofile": _cprofile}
