"""Each peer's own virtual environment, kept between runs, and the best settings found for it."""

import getpass
import hashlib
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from .arrivals import BenchmarkError


class Install:
    def __init__(self, peer, python):
        self.peer = peer
        self.base_python = python
        # Our own Django and psycopg, unless the peer needs others.
        shared = [peer.django or f"Django=={version('Django')}", f"psycopg[binary]=={version('psycopg')}"]
        self.requirements = [*peer.requirements, *(shared if peer.is_django else [])]
        identity = _output(python, "-c", "import sys; print(sys.base_prefix, sys.version)") + str(self.requirements)
        home = Path(tempfile.gettempdir()) / f"dirthara-benchmark-peers-{getpass.getuser()}"
        home.mkdir(mode=0o700, exist_ok=True)
        if home.owner() != getpass.getuser():
            raise BenchmarkError(f"{home} belongs to another user. Set TMPDIR to a folder of your own.")
        self.folder = home / f"{peer.name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        self.python = self.folder / "bin" / "python"
        self._versions = self.folder / "versions.json"
        self._best = self.folder / "best-settings.json"
        if not self._versions.exists():
            self._install()

    def _install(self):
        if _output(self.base_python, "-c", "import sys; print(sys.version_info >= (3, 12))") != "True":
            raise BenchmarkError("The peers need Python 3.12 or newer. Name one with --peer-python.")
        print(f"Installing {self.peer.name} into {self.folder}", file=sys.stderr)
        _output(self.base_python, "-m", "venv", "--clear", self.folder)
        _output(self.python, "-m", "pip", "install", *self.requirements)
        self._versions.write_text(_output(self.python, "-m", "pip", "list", "--format=json"))

    def describe(self):
        shown = {self.peer.name, "django", "psycopg", "asyncpg", "uvloop"}
        packages = [each for each in json.loads(self._versions.read_text()) if each["name"].lower() in shown]
        versions = [f"{each['name']} {each['version']}" for each in packages]
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        origin = "the fastest in peer-settings" if self._best.exists() else "peer-settings has not been run here"
        return f"{', '.join(versions)}, {_output(self.python, '--version')}; {settings} ({origin})"

    @property
    def settings(self):
        return json.loads(self._best.read_text()) if self._best.exists() else self.peer.candidates[0]

    def remember(self, settings):
        self._best.write_text(json.dumps(settings))


def _output(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except subprocess.CalledProcessError as error:
        raise BenchmarkError(f"{' '.join(map(str, command))} failed:\n{error.stderr}") from None
