"""A process that hosts one contender and runs what it is asked to. Its start-up is outside every clock."""

import os
import subprocess
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from .arrivals import BenchmarkError

ROOT = Path(__file__).parents[3]
_TIMEOUT_SECONDS = 1_200


class Child:
    """A job is the name of a method of the hosted object, or a module's function."""

    def __init__(self, python=sys.executable):
        self._pipe, theirs = Pipe()
        environment = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
        with theirs:
            self.process = subprocess.Popen(
                [python, "-m", __name__, str(theirs.fileno())],
                env=environment | {"PYTHONPATH": str(ROOT)},
                cwd=ROOT,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )

    def host(self, factory, *args, **kwargs):
        self.call(factory, *args, **kwargs)
        return self

    def start(self, job, *args, **kwargs):
        self._pipe.send((job, args, kwargs))

    def is_done(self, wait=0):
        return self._pipe.poll(wait)

    def result(self):
        if not self.is_done(_TIMEOUT_SECONDS):
            raise BenchmarkError(f"A process gave no answer in {_TIMEOUT_SECONDS} s.")
        try:
            error, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise BenchmarkError(f"A process ended with status {self.process.wait()}.") from None
        if error:
            raise BenchmarkError(error)
        return value

    def call(self, job, *args, **kwargs):
        self.start(job, *args, **kwargs)
        return self.result()

    def close(self):
        self._pipe.close()
        self.process.kill()
        self.process.wait()


def _serve(pipe):
    """The first job builds the hosted object."""
    hosted = None
    while True:
        job, args, kwargs = pipe.recv()
        try:
            value = (getattr(hosted, job) if isinstance(job, str) else job)(*args, **kwargs)
        except Exception:
            pipe.send((traceback.format_exc(), None))
            continue
        if hosted is None:
            hosted, value = value, None
        pipe.send((None, value))


if __name__ == "__main__":
    with suppress(EOFError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
