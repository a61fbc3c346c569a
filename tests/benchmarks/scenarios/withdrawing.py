"""Cancel, replace, erase and the tenant filter at ten thousand and at a million rows.

Half of a table is the delivered history of one replace_key. The other half waits, each row with a key of its own.
Filling is most of the work, so each fill serves both scenarios.
"""

from functools import partial
from io import StringIO
from itertools import count

from django.apps import apps
from django.core.management import call_command
from django.db import transaction

from dirthara_messaging import outbox
from dirthara_messaging.schema import APP_LABEL, replace_lane_of

from ..contenders.outbox import ORDER_NAME, Order, Outbox
from ..contenders.site import bulk_fill
from ..harness.arrivals import BenchmarkError, payload
from ..harness.clock import Stopwatch
from ..harness.databases import VENDORS
from .big_tables import growth

BUSY_KEY, DAY = "busy", 86_400
CALLS = 30
# The rows of one person, or of a small tenant.
FEW = 20


class Reminders(Outbox):
    def __init__(self, database, rows):
        super().__init__(database)
        self._serials, self._rows = count(), apps.get_model(APP_LABEL, "OutboxMessage").objects
        busy = {"replace_key": f"'{BUSY_KEY}'", "lane": replace_lane_of(ORDER_NAME, BUSY_KEY)}
        bulk_fill(rows // 2, "delivered", more=busy)
        others = {"replace_key": "'other'", "lane": "n * 4000000007", "in_order": "TRUE", "tenant": "'large'"}
        bulk_fill(rows // 2, "scheduled", more=others)

    def timed_call(self, name, replace_key, profile):
        """One call with its commit, for a message that waits."""
        replace_key, order, seconds = replace_key or f"key-{next(self._serials)}", Order(**payload(1)), 0
        publish = partial(outbox.publish, order, delay=DAY, replace_key=replace_key)
        for _ in range(CALLS):
            with transaction.atomic():
                waiting = publish()
            calls = {
                "replace": publish,
                "cancel by key": partial(outbox.cancel, Order, replace_key=replace_key),
                "cancel by id": partial(outbox.cancel, waiting),
            }
            with Stopwatch(profile) as watch, transaction.atomic():
                result = calls[name]()
            seconds += watch.seconds
            if not result or self._rows.filter(message_id=waiting).exists():
                raise BenchmarkError(f"After a {name}, the message that waited is still there.")
        return seconds / CALLS

    def timed_command(self, name, option, profile):
        """On new rows, which alone match the filter."""
        value, output = f"person-{next(self._serials)}", StringIO()
        with transaction.atomic():
            outbox.publish_many([Order(number, value, "", 0) for number in range(FEW)], key=value, delay=DAY)
        ids = list(self._rows.order_by("-id").values_list("id", flat=True)[:FEW])
        self._rows.filter(pk__in=ids).update(tenant=value if option == "--tenant" else None)
        erases = name == "outbox_erase"
        with Stopwatch(profile) as watch:
            call_command(name, option, value, *["--noinput"] * erases, stdout=output)
        left = self._rows.filter(pk__in=ids)
        if left.exists() if erases else not all(str(row.message_id) in output.getvalue() for row in left):
            raise BenchmarkError(f"{name} {option} missed rows: {output.getvalue()}")
        left.delete()
        return watch.seconds


_CALLS = {
    "replace": ("timed_call", "replace", None),
    "cancel by key": ("timed_call", "cancel by key", None),
    "cancel by id": ("timed_call", "cancel by id", None),
    "replace, long history": ("timed_call", "replace", BUSY_KEY),
    "cancel by key, long history": ("timed_call", "cancel by key", BUSY_KEY),
}
_COMMANDS = {
    f"{name} {option}": ("timed_command", name, option)
    for name, option in [
        ("outbox_erase", "--key"),
        ("outbox_erase", "--tenant"),
        ("outbox_erase", "--contains"),
        ("outbox_inspect", "--tenant"),
    ]
}
# Scenario -> what it times, and in how many rounds.
_MEASURES = {"cancel": (_CALLS, 5), "erase": (_COMMANDS, 2)}


def _vendors(bench, scenario):
    """A search of a million payloads takes too long to repeat on each database."""
    if scenario not in bench.options.scenarios:
        return []
    return bench.options.databases[: 1 if scenario == "erase" else None]


def _survey(bench):
    """(scenario, vendor) -> what was timed -> rows -> seconds."""
    if "withdrawing" in bench.shared:
        return bench.shared["withdrawing"]
    results = {}
    for vendor in _vendors(bench, "cancel") or _vendors(bench, "erase"):
        with bench.scope():
            children = {}
            for rows in bench.size((10_000, 1_000_000), (600, 1_200)):
                database = bench.database(vendor)
                children[rows] = bench.outbox(database, kind=Reminders, rows=rows)
                database.level()
            for scenario, (jobs, rounds) in _MEASURES.items():
                for name, job in jobs.items() if vendor in _vendors(bench, scenario) else ():
                    pair = {rows: partial(child.call, *job, f"{vendor}-{name}") for rows, child in children.items()}
                    for warm_up in pair.values():
                        warm_up()
                    results.setdefault((scenario, vendor), {})[name] = bench.alternate(pair, rounds)
    return bench.shared.setdefault("withdrawing", results)


def _report(bench, section, scenario, title):
    """A table for each database, and how much each measure grows."""
    for vendor in _vendors(bench, scenario):
        measures = _survey(bench)[scenario, vendor]
        samples = {f"{name}, {rows:,} rows": each for name in measures for rows, each in measures[name].items()}
        section.table(f"{title} on {VENDORS[vendor]}", "ms", samples, scale=1e3)
        yield VENDORS[vendor], {name: growth(seconds) for name, seconds in measures.items()}


def cancel(bench, section):
    """Cancel and replace at a million rows against ten thousand, also for a much used key, on each database."""
    for vendor, growths in _report(bench, section, "cancel", "One call and its commit"):
        worst = max(growths, key=growths.get)
        section.target(f"cancel: a million rows on {vendor}, the worst call: {worst}", growths[worst], "at most", 1.5)


def erase(bench, section):
    """outbox_erase and the tenant filter, for 20 rows in a million and in ten thousand, on the first of --databases."""
    for vendor, growths in _report(bench, section, "erase", f"A command that finds {FEW} rows"):
        section.target(f"erase: a million rows on {vendor}, by key", growths["outbox_erase --key"], "at most", 2)
