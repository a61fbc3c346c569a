"""What the testing kit adds to a project's own suite."""

from functools import partial

from django.db import transaction

from dirthara_messaging import testing

from ..contenders.outbox import Outbox
from ..contenders.raw_sql import FLOOR, RawSql
from ..harness.arrivals import receive_json
from ..harness.bench import fill_and_drain


class InTestCase(Outbox):
    def drain(self):
        with transaction.atomic():
            for envelope in testing.drain_outbox():
                receive_json(envelope.payload)


def drain_outbox(bench, section):
    """testing.drain_outbox() inside a transaction, with 1, 100 and 5,000 messages."""
    ours, floor = bench.database(), bench.database()
    entries = {
        "remote": (bench.outbox(ours, kind=InTestCase), ours),
        "local handler": (bench.outbox(ours, kind=InTestCase, handler_seconds=0), ours),
        FLOOR: (bench.child().host(RawSql, floor.settings), floor),
    }

    def seconds(child, database, count):
        return count / fill_and_drain(child, database, count, profile=f"drain-outbox-{count}")

    for entry in entries.values():
        fill_and_drain(*entry, 1, profile=None)
    for count in bench.size((1, 100, 5_000), (1, 100)):
        runs = {label: partial(seconds, *entry, count) for label, entry in entries.items()}
        table = section.table(f"drain_outbox of {count:,}", "ms", bench.alternate(runs), scale=1e3, baseline=FLOOR)
        section.distances[f"drain_outbox of {count:,}"] = table.ratio("remote", FLOOR)
