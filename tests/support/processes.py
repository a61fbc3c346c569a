"""Real `manage.py` processes on the test's databases and settings."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from django.conf import settings
from django.db import connections

from .waiting import wait_until

ROOT = Path(__file__).parents[2]


def child_environment(**overrides):
    """The environment in which tests.settings equals this test's, plus the overridden settings."""
    shared = {
        "DATABASES": {alias: connections[alias].settings_dict for alias in connections},
        "DIRTHARA_MESSAGING": settings.DIRTHARA_MESSAGING,
    }
    return os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "TEST_SETTINGS_JSON": json.dumps(shared | overrides),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
    }


class Process(subprocess.Popen):
    def __init__(self, arguments, log, **overrides):
        self.log = log
        with log.open("w") as output:
            super().__init__(
                [sys.executable, "-m", "django", *map(str, arguments)],
                env=child_environment(**overrides),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for_output(self, text, timeout=30):
        try:
            wait_until(lambda: text in self.output or self.poll() is not None, timeout, repr(text))
        finally:
            assert text in self.output, self.output
        return self

    def pause(self):
        """Its other threads run on for a moment after the signal, so wait until all have stopped."""
        self.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOWAIT)

    def stop(self, timeout=15):
        self.send_signal(signal.SIGTERM)
        return self.wait(timeout)
