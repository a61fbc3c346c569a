"""--reload: one process only starts the command in another, again after each change. watcher.py runs in that other.

Django's run_with_reloader() does not fit. It ends the process in the middle of any work, it kills the child on SIGTERM,
and it survives an error during start-up only for runserver.
"""

import json
import os
import subprocess
import sys

from .. import compat
from . import watcher
from .process import stop_on_signals

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1));"
    f" from {watcher.__name__} import main; sys.exit(main(int(sys.argv.pop(1))))"
)


def run_until_stopped() -> int:
    """Run this process's command line in a child, and return the last child's exit code."""
    # A byte for each request to stop. A signal would count twice when the child gets it too, as with Ctrl-C.
    # The pipe also ends when this process is killed, so that the child is never left behind.
    reading, writing = os.pipe()
    arguments, requests, child = _child_arguments(_inheritable(reading)), 0, None

    def stop() -> None:
        nonlocal requests
        requests += 1
        os.write(writing, b".")
        if requests > 2 and child:
            child.kill()

    code = watcher.RELOAD
    with stop_on_signals(stop):
        while code == watcher.RELOAD and not requests:
            child = subprocess.Popen(arguments, close_fds=False)
            code = child.wait()
            # A debugger that was waiting for input may have turned it off.
            compat.autoreload.ensure_echo_on()
    if requests:
        return 0
    return code if code >= 0 else 128 - code


def _child_arguments(pipe: int) -> list[str]:
    """Python with its options, the watcher, and then what it is to run: a script or `-m module`, with arguments."""
    arguments = [str(each) for each in compat.autoreload.get_child_arguments()]
    program = len(arguments) - len(sys.argv)
    if program and arguments[program - 1] == "-m":
        program -= 1
    path = json.dumps([str(each) for each in sys.path])
    return [sys.executable, *arguments[1:program], "-c", _START, path, str(pipe), *arguments[program:]]


def _inheritable(descriptor: int) -> int:
    os.set_inheritable(descriptor, True)
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(descriptor)
    return descriptor
