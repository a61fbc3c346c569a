"""python -m tests.benchmarks [SCENARIO ...]"""

import json
import os
import shlex
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import django
from django.conf import settings
from django.db import OperationalError

from .contenders.outbox import OURS
from .contenders.raw_sql import FLOOR
from .harness.arrivals import BenchmarkError
from .harness.bench import Bench
from .harness.clock import PROFILE_VARIABLE
from .options import parse
from .report import machine
from .report.chart import chart
from .report.markdown import report_text, section_text, summary_text
from .report.profiles import print_profiles
from .report.results import Report, Section
from .scenarios.index import CHARTED, SCENARIOS


def main():
    options, report = parse(), Report()
    if options.list:
        for name, scenario in SCENARIOS.items():
            print(f"{name:<18}{scenario.__doc__.splitlines()[0]}")
        return 0
    for saved in options.load:
        report.load(saved)
    if not options.load:
        measure(options, report)
    save(options, report)
    print(report_text(report) if options.load else summary_text(report))
    if options.svg:
        draw(options.svg, report)
    return any(section.error for section in report.sections.values())


def measure(options, report):
    settings.configure(USE_TZ=True)
    django.setup()
    # So that the databases are dropped then as well.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report.environment = {"Command": shlex.join(["python", "-m", "tests.benchmarks", *options.shown])}
    report.environment |= machine.describe()
    if options.quick or options.profile:
        report.environment["Warning"] = "with --quick or --profile the figures and results mean nothing"
    if options.profile:
        profiles = Path(tempfile.mkdtemp(prefix="dirthara-profile-"))
        os.environ[PROFILE_VARIABLE] = f"{options.profile}:{profiles}"
    bench = Bench(options, report)
    for name in options.scenarios:
        report.sections[name] = run(bench, SCENARIOS[name])
        print(section_text(name, report.sections[name]), flush=True)
        save(options, report)
    if options.profile:
        print_profiles(profiles)


def run(bench, scenario):
    """One scenario's failure does not cost the others their run."""
    section, started = Section(), time.monotonic()
    try:
        with bench.scope():
            scenario(bench, section)
    except BenchmarkError as error:
        section.error = str(error)
    except OperationalError as error:
        section.error = f"{error}\nSee --help for the variables that name the servers."
    except Exception:
        section.error = traceback.format_exc()
    section.seconds = time.monotonic() - started
    return section


def save(options, report):
    if options.json:
        options.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    if options.markdown:
        options.markdown.write_text(report_text(report), encoding="utf-8")


def draw(path, report):
    sections = [report.sections[name] for name in CHARTED if name in report.sections]
    tables = [section.tables[0] for section in sections if section.tables]
    if not tables:
        sys.exit(f"There is no chart without the figures of {' or '.join(CHARTED)}.")
    path.write_text(chart(tables, ours=OURS, floor=FLOOR), encoding="utf-8")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
