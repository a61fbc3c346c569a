"""Set up .venv and run the demo, the tests or the linters. It needs only Python 3.11+, venv and pip.

python3 run.py demo
python3 run.py test [pytest arguments]
python3 run.py lint
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
DRIVERS = {"postgres": "psycopg[binary]", "psql": "psycopg[binary]", "mysql": "mysqlclient"}


def run(program: str, *arguments: str) -> None:
    if code := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT):
        sys.exit(code)


def install(extras: str) -> None:
    url = os.environ.get("DATABASE_URL", "").strip().lower()
    wanted = ["--editable", f".[{extras}]", *(name for scheme, name in DRIVERS.items() if url.startswith(scheme))]
    digest = hashlib.sha256(repr(wanted).encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / f"installed-{digest[:16]}"
    if not stamp.exists():
        print(f"Installing into {VENV.name} ...", flush=True)
        if not (PROGRAMS / "pip").exists():
            venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        run("python", "-m", "pip", "install", "--quiet", *wanted)
        stamp.touch()


def demo(arguments: list[str]) -> None:
    install("example,redis,rabbitmq")
    run("python", "manage.py", "demo", *arguments)


def test(arguments: list[str]) -> None:
    install("dev")
    run("pytest", *(arguments or ["--numprocesses=2"]))
    if not arguments:
        run("pytest", "example_project", "--ds=example_project.settings")


def lint(arguments: list[str]) -> None:
    install("dev,lint")
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports")
    run("mkdocs", "build", "--strict")


if __name__ == "__main__":
    tasks = {"demo": demo, "test": test, "lint": lint}
    if sys.version_info < (3, 11) or len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](sys.argv[2:])
