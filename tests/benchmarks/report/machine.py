"""The hardware and versions behind a run's figures."""

import os
import platform
import subprocess
from datetime import date
from importlib.metadata import distributions
from pathlib import Path

import psutil

from ..harness.child import ROOT

_LIBRARIES = {"django", "msgspec", "psycopg", "mysqlclient", "pydantic", "redis", "pika", "confluent-kafka", "urllib3"}


def describe():
    libraries = {f"{each.name} {each.version}" for each in distributions() if each.name.lower() in _LIBRARIES}
    memory = psutil.virtual_memory().total / 2**30
    return {
        "Date": date.today().isoformat(),
        "Machine": f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}",
        "Busy before the run": f"{psutil.cpu_percent(interval=0.3):.0f}% of all cores",
        "Package": _commit(),
        "Python": ", ".join([platform.python_version(), *sorted(libraries, key=str.lower)]),
    }


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def _commit():
    if not (ROOT / ".git").exists():
        return "not a git checkout"
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return f"commit {described.stdout.strip()}"
