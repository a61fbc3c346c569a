"""The operator's commands on many rows, against one SQL statement that makes the same change."""

from functools import partial
from importlib import import_module

from django.core.management import call_command

from dirthara_messaging.schema import MESSAGE_TABLE, Phase

from ..contenders.site import bulk_fill
from ..harness.arrivals import BenchmarkError
from ..harness.clock import Stopwatch
from ..harness.databases import VENDORS

_RETRY = f"UPDATE {MESSAGE_TABLE} SET phase = {Phase.READY:d}, attempts = 0, due_at = CURRENT_TIMESTAMP"
# The rows' shape before, the command's arguments, and the floor.
COMMANDS = {
    "outbox_retry": ("failed", ["--all"], _RETRY),
    "outbox_discard": ("failed", ["--all"], f"DELETE FROM {MESSAGE_TABLE} WHERE phase = {Phase.FAILED:d}"),
    "outbox_prune": ("delivered", [], f"DELETE FROM {MESSAGE_TABLE} WHERE phase = {Phase.DELIVERED:d}"),
}


def _timed_command(name):
    import_module(f"dirthara_messaging.management.commands.{name}")
    with Stopwatch(name) as watch:
        call_command(name, *COMMANDS[name][1], "--noinput", verbosity=0)
    return watch.seconds


def _run(child, database, name, count, *, raw):
    shape, _, statement = COMMANDS[name]
    database.empty()
    child.call(bulk_fill, count, shape)
    database.level()
    if raw:
        with Stopwatch() as watch:
            database.query(statement)
    seconds = watch.seconds if raw else child.call(_timed_command, name)
    left = list(database.query(f"SELECT phase, count(*) FROM {MESSAGE_TABLE} GROUP BY phase"))
    if left != ([(Phase.READY, count)] if name == "outbox_retry" else []):
        raise BenchmarkError(f"After {name} of {count} rows, these phases and counts are left: {left}")
    return seconds


def operations(bench, section):
    """Retry, discard and prune of 1,000 and of 100,000 rows, on the first of --databases."""
    vendor = bench.options.databases[0]
    database = bench.database(vendor)
    child = bench.outbox(database, RETENTION_SECONDS=0)
    for count in bench.size((1_000, 100_000), (1_000,)):
        runs = {}
        for name in COMMANDS:
            runs[name] = partial(_run, child, database, name, count, raw=False)
            runs[f"{name} as one statement"] = partial(_run, child, database, name, count, raw=True)
        table = section.table(f"{count:,} rows on {VENDORS[vendor]}", "ms", bench.alternate(runs, rounds=2), scale=1e3)
        for name in COMMANDS:
            section.distances[f"{name} of {count:,}"] = table.ratio(name, f"{name} as one statement")
