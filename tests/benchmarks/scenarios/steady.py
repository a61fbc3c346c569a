"""Publishing, draining and pruning together, for long enough that a slow decay shows."""

import time
from bisect import bisect

from django.db import connection, transaction

from dirthara_messaging import outbox
from dirthara_messaging.schema import MESSAGE_TABLE, Phase

from ..contenders.outbox import Order
from ..harness.arrivals import BenchmarkError, arrived, payload
from ..harness.bench import check_delivery, dispatching
from ..harness.watch import Memory

BATCH = 200
LEAD = 5_000
RETENTION_SECONDS = 10


def _is_waiting(row_id):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT phase FROM {MESSAGE_TABLE} WHERE id = {row_id}")
        return cursor.fetchone() not in (None, (Phase.DELIVERED,))


def _publish_until(end):
    """When each batch committed. Never far ahead of the dispatcher, so the rate is what both can keep up."""
    moments, number = [], 1
    while time.monotonic() < end:
        if _is_waiting(number - LEAD):
            time.sleep(0.01)
            continue
        with transaction.atomic():
            outbox.publish_many(Order(**payload(each)) for each in range(number, number + BATCH))
        moments.append(time.monotonic())
        number += BATCH
    return moments


def steady(bench, section):
    """Ten minutes of publishing and draining at full speed, with pruning on. Only when named."""
    database, minute = bench.database(), bench.size(60, 0.8)
    publisher, dispatcher = bench.outboxes(2, database, RETENTION_SECONDS=bench.size(RETENTION_SECONDS, 1))
    by_hand = database.value("SHOW autovacuum") == "off"
    memory, sizes = Memory(dispatcher), {}
    publisher.call("fill", [0])
    with dispatching(dispatcher, publisher):
        start = time.monotonic()
        ends = {f"minute {number}": start + number * minute for number in range(1, 11)}
        publisher.start(_publish_until, max(ends.values()))
        for label, end in ends.items():
            time.sleep(max(0, end - minute / 2 - time.monotonic()))
            if by_hand:
                database.query(f"VACUUM ANALYZE {MESSAGE_TABLE}")
            time.sleep(max(0, end - time.monotonic()))
            memory.sample()
            sizes[label] = [database.value(f"SELECT pg_total_relation_size('{MESSAGE_TABLE}')") / 1e6]
        moments = publisher.result()
    published = 1 + len(moments) * BATCH
    check_delivery(dispatcher, range(published))
    if (kept := database.value(f"SELECT count(*) FROM {MESSAGE_TABLE}")) == published:
        raise BenchmarkError("Nothing was pruned.")
    note = f"{published:,} messages, of which {kept:,} were still stored at the end."
    if by_hand:
        note += " The server has autovacuum off, so the benchmark ran VACUUM ANALYZE once a minute in its place."
    counts = {label: [bisect(moments, end) - bisect(moments, end - minute)] for label, end in ends.items()}
    first, *_, last = ends
    table = section.table(
        "Published and delivered", "messages/s", counts, scale=BATCH / minute, baseline=first, note=note
    )
    section.table("The table with its indexes", "MB", sizes, baseline=first)
    # Less the benchmark's own record of arrivals in that process.
    record = [bisect(moments, end) * BATCH * arrived.itemsize / 1e6 for end in ends.values()]
    used = {label: [total - own] for label, total, own in zip(ends, memory.samples, record, strict=True)}
    section.table("The dispatcher's memory", "MB", used, baseline=first)
    section.target("steady: the last minute against the first", table.ratio(last, first), "at least", 0.8)
