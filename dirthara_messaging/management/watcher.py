"""The child process of --reload: run manage.py, and stop it cleanly when a file changes.

This starts before the settings are read, so that it outlives any error in them or in the apps. It can therefore
import nothing that needs Django to be set up.
"""

import os
import runpy
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Literal, NoReturn

from ..compat import autoreload

# The exit code that asks for a new process. It is runserver's too.
RELOAD = 3


class Reloader(autoreload.StatReloader):
    """Django's, which is also told of each file just before it is imported.

    So it notices an edit during start-up, the fix of a module that failed to import, and a module that was missing.
    """

    def __init__(self, on_change: Callable[[Path], None]) -> None:
        super().__init__()
        self._on_change = on_change
        self.apps_are_ready = False
        self._has_asked_apps = False
        self._noted: set[Path] = set()
        self._unseen: deque[tuple[Path, float]] = deque()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """As an entry of sys.meta_path. It leaves the importing to the others."""
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            for folder in path or sys.path[:1]:
                self.note(Path(folder, f"{name.rpartition('.')[2]}.py"))
        elif spec.origin:
            self.note(Path(spec.origin))

    def note(self, file: Path) -> None:
        if file not in self._noted:
            self._noted.add(file)
            try:
                self._unseen.append((file, file.stat().st_mtime))
            except OSError:
                self._unseen.append((file, 0))

    def snapshot_files(self) -> Iterator[tuple[Path, float]]:
        if self.apps_are_ready and not self._has_asked_apps:
            # Django and other apps now add templates, translations and files of their own.
            self._has_asked_apps = True
            autoreload.autoreload_started.send_robust(sender=self)
        while self._unseen:
            file, modified = self._unseen.popleft()
            self.extra_files.add(file := file.resolve())
            yield file, modified
        # Django reads sys.modules, from which a failing import may just be removing a module. The next look works.
        with suppress(KeyError):
            yield from super().snapshot_files()

    def notify_file_changed(self, path: Any) -> None:
        # A receiver that returns True has dealt with it, as Django's does with a template.
        answers = autoreload.file_changed.send_robust(sender=self, file_path=path)
        if not any(answer is True for _, answer in answers):
            self._on_change(path)


class Watcher:
    def __init__(self) -> None:
        self.reloader = Reloader(self._reload)
        self.exit_code = 0
        # Set by a command that failed for a reason which a new process does not have.
        self.restart_at_once = False
        # Set by the command as it ends. Limits the wait for threads that user code has started.
        self.limit_exit: Callable[[int], None] = lambda code: None
        self._stop: Callable[[], None] = self._exit
        self._requests: Counter[str] = Counter()
        self._passed_on = 0
        self._asked = threading.Event()
        # Signal handlers take it too.
        self._lock = threading.RLock()

    def serve(self, stop: Callable[[], None]) -> Callable[[], None]:
        """From now on there may be work under way, so `stop` ends the command. Returns what a signal is to call."""
        with self._lock:
            self._stop = stop
        self.reloader.apps_are_ready = True
        return lambda: self._request_stop("signal")

    def run(self, pipe: int) -> int:
        sys.meta_path.insert(0, self.reloader)
        threading.Thread(target=self._follow_parent, args=[pipe], name="outbox parent", daemon=True).start()
        threading.Thread(target=self.reloader.run_loop, name="outbox reloader", daemon=True).start()
        with suppress(KeyboardInterrupt):
            if not self._run_program() and not self._asked.is_set():
                if self.restart_at_once:
                    self.exit_code = RELOAD
                else:
                    _say("Waiting for a change to the code. Fix the error and save a file, or stop with Ctrl-C.")
                    # Without a timeout, Ctrl-C would not end the wait on Windows.
                    while not self._asked.wait(1):
                        pass
        self.limit_exit(self.exit_code)
        return self.exit_code

    def _run_program(self) -> bool:
        """Say whether it ended well."""
        del sys.argv[0]
        try:
            if sys.argv[0] == "-m":
                del sys.argv[0]
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                self.reloader.note(Path(sys.argv[0]).absolute())
                runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as end:
            if not isinstance(end.code, int | None):
                _say(str(end.code))
            return not end.code
        except Exception:
            traceback.print_exc()
            return False
        return True

    def _follow_parent(self, pipe: int) -> None:
        while os.read(pipe, 1):
            self._request_stop("parent")
        self._request_stop("parent")

    def _reload(self, changed: Path) -> None:
        with self._lock:
            if not self._asked.is_set():
                _say(f"{changed} changed, reloading.")
                self._request_stop("change")

    def _request_stop(self, source: Literal["signal", "parent", "change"]) -> None:
        with self._lock:
            requests = self._requests
            requests[source] += 1
            self.exit_code = RELOAD if source == "change" else 0
            # One Ctrl-C arrives both ways, and only a second one may end the wait for work under way.
            while self._passed_on < requests["change"] + max(requests["signal"], requests["parent"]):
                self._passed_on += 1
                self._asked.set()
                self._stop()

    def _exit(self) -> NoReturn:
        """The command holds nothing yet, and its start-up may be stuck."""
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(self.exit_code)


# Only in the child process.
current: Watcher | None = None


def main(pipe: int) -> int:
    global current
    if sys.platform == "win32":
        import msvcrt

        pipe = msvcrt.open_osfhandle(pipe, os.O_RDONLY)
    os.set_inheritable(pipe, False)
    current = Watcher()
    return current.run(pipe)


def _say(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)
