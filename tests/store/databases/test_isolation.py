"""The project's isolation level, and the locks that a dispatcher's work puts in others' way."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from django.db import connection, connections, transaction

from dirthara_messaging import outbox
from dirthara_messaging.store import Store
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.store.prune import Expired, prune_batch
from dirthara_messaging.store.settle import settle
from tests.support.databases import databases_with, default_database, isolation
from tests.support.outbox import commit, effects, rows
from tests.support.traffic import assert_traffic_arrives, publish_traffic
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.only_on("postgresql", "mysql")


def in_thread(pool, level, work):
    """On a connection of its own, which gives up on a lock after a second."""
    settings = databases_with(OPTIONS=isolation(level))["default"]

    def run():
        connections["default"] = type(connections["default"])(settings, "default")
        limit = "SESSION innodb_lock_wait_timeout = 1" if connection.vendor == "mysql" else "lock_timeout = '1s'"
        try:
            Store.using("default").run(f"SET {limit}")
            return work()
        finally:
            connection.close()

    return pool.submit(run)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_strict_isolation_keeps_order_and_costs_no_attempt(broker, configure, spawn, level):
    configure(LEASE_SECONDS=2, CONCURRENCY=2, BATCH_SIZE=10)
    with default_database(OPTIONS=isolation(level)):
        dispatchers = [spawn("outbox_dispatch") for _ in range(3)]
        # These handlers outlast several renewals of their lease.
        publish_traffic(3, script="sleep 2.5")
        publish_traffic(297, start=3)

        assert_traffic_arrives(broker, 300)
        assert not rows.exclude(attempts=1, last_error="")
        assert [each.stop() for each in dispatchers] == [0, 0, 0]


@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
@pytest.mark.parametrize("work", ["claim", "settle", "prune"])
def test_a_dispatchers_open_transaction_blocks_no_publisher_and_no_other_claim(transactional_db, level, work):
    def claim():
        return Claimer(Scope("remote"), "tests", "worker", 60).claim(Store.using("default"), 10)

    def bystander():
        commit(map(Parcel, range(50)))
        commit([Parcel(0)], key="key")
        with transaction.atomic():
            outbox.publish(Parcel(0), dedup_key="new")
        return claim()

    commit(map(Parcel, range(500)))
    first, second, seen = claim(), claim(), []
    settle(Store.using("default"), first, first.ids, {}, {})
    with ThreadPoolExecutor(1) as pool, default_database(OPTIONS=isolation(level)):

        def before_commit(execute, sql, *rest):
            if sql == "COMMIT":
                seen.append(in_thread(pool, level, bystander).result())
            return execute(sql, *rest)

        store = Store.using("default")
        with connection.execute_wrapper(before_commit):
            if work == "claim":
                claim()
            elif work == "settle":
                settle(store, second, second.ids, {}, {})
            else:
                assert prune_batch(store, Expired("remote", False, 0), None)[0] == 10

    # Pruning finds, records and deletes in a transaction each.
    assert [len(each.ids) for each in seen] == [10] * (3 if work == "prune" else 1)


def test_a_publishers_open_transaction_blocks_no_dispatcher(broker, spawn):
    commit(map(Parcel, range(10)), key="key")
    with transaction.atomic():
        outbox.publish_many([Parcel(10), Job(10)], key="key")
        assert spawn("outbox_dispatch", "--once").wait(30) == 0

    assert broker.numbers == list(range(10))


@pytest.mark.slow
@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
def test_publishers_beside_dispatchers_and_pruning_meet_no_lock_or_deadlock(broker, configure, spawn, level):
    configure(CONCURRENCY=2, BATCH_SIZE=60)
    numbers, done, published = count(), threading.Event(), []

    def publish():
        while not done.wait(0.02):
            batch = [next(numbers) for _ in range(10)]
            commit([Job(batch[0]), *map(Parcel, batch[1:])], key=batch[0] % 7 or None)
            published.extend(batch)

    with default_database(OPTIONS=isolation(level)), ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            spawn("outbox_dispatch").wait_for_output("serves")
        publishers = [in_thread(pool, level, publish) for _ in range(3)]
        pruned = 0
        try:
            while pruned < 3_000 and not any(each.done() for each in publishers):
                pruned += wait_until(lambda: prune_batch(Store.using("default"), Expired("remote", False, 0), None))[0]
        finally:
            done.set()
        for each in publishers:
            each.result()
        wait_until(lambda: not rows.pending().exists() and not rows.processing().exists())
        wait_until(lambda: len(effects()) + len(broker.numbers) >= len(published))

        assert sorted(effects() + broker.numbers) == sorted(published)
