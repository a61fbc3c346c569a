"""A message costs what it should, however many index entries lie before it that no claim can use."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from itertools import accumulate, cycle

import pytest
from django.db import connection
from django.utils import timezone

from dirthara_messaging import operations
from dirthara_messaging.dispatcher import Dispatcher
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.schema import Phase
from dirthara_messaging.store import Store, bookmarks
from dirthara_messaging.store.bookmarks import FullSearch
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope, having_rows
from dirthara_messaging.store.settle import settle
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.bulk import fill
from tests.support.outbox import commit, rows, wait_for_deliveries
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel

from .test_big_tables import CountingStore

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def scope():
    return Scope.of_names("remote", {"testapp.Parcel": 1})


@pytest.fixture
def searches_take(monkeypatch):
    """Set the seconds that a full search, and one that passes nothing, seem to take."""

    def searches_take(full, empty):
        monkeypatch.setattr(bookmarks, "perf_counter", accumulate(cycle([0, full, 0, empty])).__next__)

    return searches_take


def search_until_slow(scope):
    full_search = FullSearch([scope])
    wait_until(lambda: full_search.run(Store(connection)) and scope.bookmark.start, timeout=10)


def cost_of_a_message(claimer, key=None):
    """As at low traffic: a poll, a claim, its settling, and a claim that finds nothing."""
    commit([Parcel(0)], key=key)
    store = CountingStore(connection)
    with store.transaction():
        assert having_rows(store, [claimer.scope.due_rows(store)]) == [True]
    claim = claimer.claim(store, 10)
    settle(store, claim, claim.ids, {}, {})
    assert claimer.claim(store, 10) is None
    return store.work


def old_row(**fields):
    return OutboxMessageFactory(message=Parcel(1), due_at=timezone.now() - timedelta(days=1), **fields)


def test_rows_of_an_unknown_name_add_nothing_to_a_messages_cost(scope):
    claimer = Claimer(scope, "tests", "worker", 30)
    alone = cost_of_a_message(claimer)
    fill(50_000, "due", name="newer.Parcel", age=10)
    without_bookmark = cost_of_a_message(claimer)
    search_until_slow(scope)
    assert cost_of_a_message(claimer) <= 3 * alone + 10 < without_bookmark / 10


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize("keys", [0, 1])
def test_an_old_snapshot_adds_nothing_to_a_messages_cost_at_low_traffic(scope, keys):
    key, claimer = "key-0" if keys else None, Claimer(scope, "tests", "worker", 30)
    alone = cost_of_a_message(Claimer(scope, "tests", "another", 30), key)
    fill(40_000, "due", keys=keys, age=10)
    with closing(connection.copy()) as report, report.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        rows.update(phase=Phase.DELIVERED, in_order=False)
        first = cost_of_a_message(claimer, key)
        search_until_slow(scope)
        cost_of_a_message(claimer, key)
        assert cost_of_a_message(claimer, key) <= 3 * alone < first / 10


@pytest.mark.parametrize(
    ("full", "empty", "pauses"),
    [(0.0005, 0.0005, [5] * 6), (0.05, 0.045, [5] * 6), (0.006, 0, [2, 4, 6, 6, 6, 6]), (1, 0, [2, 4, 8, 16, 25, 25])],
    ids=["quick", "a distant server", "slow", "very slow"],
)
def test_only_slow_searches_set_a_bookmark_and_they_grow_rare_by_steps(scope, searches_take, full, empty, pauses):
    searches_take(full, empty)
    full_search = FullSearch([scope])
    assert [full_search.run(Store(connection)) for _ in pauses] == pytest.approx(pauses)
    assert (scope.bookmark.start is None) == (pauses[0] == FullSearch.USUAL_PAUSE_SECONDS)


def test_a_row_behind_the_bookmark_goes_after_the_next_search_and_a_leased_one_stays_in_sight(scope, searches_take):
    searches_take(1, 0)
    full_search, store = FullSearch([scope]), Store(connection)
    full_search.run(store)
    row = old_row(processing=True)
    full_search.run(store)
    rows.update(lease_token=None, lease_until=None, claims=0)
    assert Claimer(scope, "tests", "worker", 30).claim(store, 10).ids == [row.id]


def test_a_search_that_began_before_rows_were_woken_hides_none(scope, searches_take):
    class WakingStore(Store):
        def rows(self, sql, params=()):
            found = super().rows(sql, params)
            scope.bookmark.clear()
            return found

    searches_take(1, 0)
    FullSearch([scope]).run(WakingStore(connection))
    assert scope.bookmark.start is None


def test_a_running_dispatcher_passes_unknown_rows_and_still_sees_rows_that_it_wakes(broker, configure, monkeypatch):
    configure(BATCH_SIZE=1)
    monkeypatch.setattr(FullSearch, "SLOW_SECONDS", -1_000)
    monkeypatch.setattr(FullSearch, "run", lambda self, store, search=FullSearch.run: search(self, store) + 600)
    OutboxMessageFactory(name="newer.Job", due_at=timezone.now() - timedelta(days=2))
    first = OutboxMessageFactory(message=Job(0), key="k", failed=True)
    for number in (1, 2):
        OutboxMessageFactory(message=Job(number), key="k", phase=Phase.HELD, due_at=timezone.now() - timedelta(days=1))
    dispatcher = Dispatcher(get_catalog(), destinations=["local"])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(dispatcher.run)
        try:
            wait_until(lambda: dispatcher._groups[0].scope.bookmark.start)
            operations.retry(rows.filter(id=first.id))
            wait_for_deliveries(3, timeout=10)
        finally:
            dispatcher.request_stop()
        running.result()
