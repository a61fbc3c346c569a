"""What a claim costs, counted by the database itself, so that a busy machine changes nothing."""

import tracemalloc
from contextlib import closing, contextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.core.management.color import no_style
from django.db import connection

from dirthara_messaging.registry import get_catalog
from dirthara_messaging.schema import MESSAGE_TABLE, Phase
from dirthara_messaging.store import Store, bookmarks
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.store.prune import PRUNE_BATCH
from dirthara_messaging.store.retention import Pruner, expired_rows
from dirthara_messaging.store.settle import settle
from tests.support.bulk import analyze, fill
from tests.support.outbox import commit, rows
from tests.testapp.messages import Parcel

pytestmark = pytest.mark.django_db(transaction=True)

PAGES_READ = f"""
    SELECT SUM(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE relname LIKE '{MESSAGE_TABLE[:15]}%%'
"""


class CountingStore(Store):
    """Adds up pages read on PostgreSQL, rows read on MySQL, and virtual machine steps on SQLite."""

    work = 0

    @contextmanager
    def transaction(self):
        with super().transaction():
            before = self._reading()
            yield
            self.work += self._reading() - before
        if connection.vendor == "sqlite":
            connection.connection.set_progress_handler(None, 0)

    def _reading(self):
        if connection.vendor == "postgresql":
            return int(self.column(PAGES_READ)[0])
        if connection.vendor == "mysql":
            status = self.rows("SHOW SESSION STATUS WHERE Variable_name REGEXP '^Handler_(read|icp_att)'")
            return sum(int(value) for _, value in status)
        connection.connection.set_progress_handler(self._step, 100)
        return 0

    def _step(self):
        self.work += 1


def new_claimer():
    return Claimer(Scope("remote"), "tests", "worker", 30)


def cost_of_a_batch(claimer, size=100):
    store = CountingStore(connection)
    batch = claimer.claim(store, size)
    assert len(batch.ids) == rows.processing().filter(destination="remote").count() == size
    assert settle(store, batch, batch.ids, {}, {}).delivered == size
    return store.work


@pytest.mark.parametrize("size", [20_000, pytest.param(1_000_000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
@pytest.mark.parametrize(
    "shape",
    [{"shape": "delivered"}, {"shape": "due"}, {"shape": "scheduled"}, {"shape": "due", "destination": "other"}],
    ids=["delivered", "due", "scheduled", "another destination"],
)
def test_a_claim_costs_what_its_batch_costs(shape, size):
    fill(size // 100, **shape, keys=50)
    fill(400, "due", keys=50, spread=7_200)
    analyze()
    small = cost_of_a_batch(new_claimer())

    fill(size - size // 100, **shape, keys=50)
    with_stale_statistics = cost_of_a_batch(new_claimer())
    analyze()

    assert 0 < max(with_stale_statistics, cost_of_a_batch(new_claimer())) <= 2 * small


@pytest.mark.parametrize("rows_when_analyzed", [0, 20])
def test_statistics_from_a_tiny_table_do_not_widen_a_claim(rows_when_analyzed):
    fill(rows_when_analyzed, "delivered")
    analyze()
    fill(600, "due")
    small = cost_of_a_batch(new_claimer(), 500)
    fill(20_000, "due", spread=7_200)
    assert cost_of_a_batch(new_claimer(), 500) <= 2 * small


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize("size", [20_000, pytest.param(200_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("keys", [0, 1, 100])
def test_an_old_snapshot_does_not_slow_claims(monkeypatch, size, keys):
    monkeypatch.setattr(bookmarks.ClaimBookmark, "RESCAN_SECONDS", 3_600)
    commit([Parcel(0), Parcel(1)], key="blocked")
    rows.filter(pk=rows.earliest("id").pk).update(phase=Phase.FAILED)
    claimer, store = new_claimer(), Store(connection)
    # With a held row, each settling reads its lanes too.
    assert (claimer.claim(store, 500), rows.filter(phase=Phase.HELD).count()) == (None, 1)
    fill(size + 1_000, "due", keys=keys)
    with closing(connection.copy()) as report, report.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        first = cost_of_a_batch(claimer, 500)
        for _ in range(size // 500):
            batch = claimer.claim(store, 500)
            settle(store, batch, batch.ids, {}, {})
        assert cost_of_a_batch(claimer, 500) <= 1.5 * first


@pytest.mark.parametrize(("seconds", "gap"), [(0, 2), (1, 22), (10, 41)])
def test_rescans_that_take_long_are_made_less_often(monkeypatch, seconds, gap):
    clock, rescans = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(bookmarks, "monotonic", lambda: clock.now)

    class SlowStore(Store):
        def rows(self, sql, params=()):
            if sql.startswith("SELECT id, CASE") and len(params) == 1:
                rescans.append(clock.now)
                clock.now += seconds
            return super().rows(sql, params)

    fill(100, "due")
    claimer = new_claimer()
    for _ in range(100):
        assert claimer.claim(SlowStore(connection), 1)
        clock.now += 1
    assert rescans[:3] == [0, gap, 2 * gap]


def test_pruning_takes_short_batches_in_flat_memory_and_only_delivered_rows(configure):
    configure(RETENTION_SECONDS=0)
    fill(20_500, "delivered", payload_bytes=1_000)
    for shape in ("due", "failed", "scheduled"):
        fill(10, shape)
    pruner = Pruner(expired_rows(get_catalog()), Store(connection).lend)

    tracemalloc.start()
    try:
        batches = [batch.deleted for batch in pruner.messages()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert (sum(batches), max(batches), rows.count()) == (20_500, PRUNE_BATCH, 30)
    assert peak < 2_000_000


class StatementCountingStore(CountingStore):
    """Keeps the work of its costliest statement."""

    most = 0

    def rows(self, sql, params=()):
        if "due_at" not in sql:
            return super().rows(sql, params)
        self.work, before = 0, self._reading()
        result = super().rows(sql, params)
        self.most = max(self.most, self._reading() - before + self.work)
        return result


@pytest.mark.parametrize("deduplicated", [False, True])
@pytest.mark.parametrize("days", [2, 8])
def test_no_read_of_a_prune_grows_with_the_rows_that_have_expired(configure, deduplicated, days):
    configure(RETENTION_SECONDS=timedelta(days=1))

    def costliest_read(count):
        fill(count, "delivered", age=days * 86_400)
        rows.update(deduplicated=deduplicated)
        store = StatementCountingStore(connection)
        assert sum(each.deleted + each.emptied for each in Pruner(kinds, store.lend).messages()) == count
        return store.most

    kinds = expired_rows(get_catalog(), ["remote"])
    small = costliest_read(2_000)
    Store(connection).run(connection.ops.sql_flush(no_style(), [MESSAGE_TABLE], reset_sequences=True)[0])
    assert 0 < costliest_read(12_000) <= 2 * small
