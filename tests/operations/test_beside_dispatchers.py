"""Actions on real commits, with dispatchers and other transactions at work."""

import threading
import time
from collections import defaultdict

import pytest
from django.db import connection, connections, transaction

from dirthara_messaging import operations, outbox
from dirthara_messaging.operations import batches
from dirthara_messaging.operations.history import Actor
from dirthara_messaging.schema import Phase
from dirthara_messaging.store import Store
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.bulk import fill
from tests.support.commands import manage
from tests.support.outbox import commit, rows, wait_for_deliveries
from tests.support.waiting import wait_until
from tests.testapp.messages import Parcel


def by_key(arrivals):
    numbers = defaultdict(list)
    for arrival in arrivals:
        numbers[int(arrival["key"])].append(arrival["number"])
    return numbers


def test_retry_and_replay_keep_each_keys_order(broker, configure, spawn, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 7)
    configure(RETRY_SCHEDULE=[], CONCURRENCY=2)
    (broken := tmp_path / "broken").touch()
    with transaction.atomic():
        for number in range(200):
            outbox.publish(Parcel(number, f"fail-while {broken}"), key=number % 20)
    spawn("outbox_dispatch", 15)
    wait_until(lambda: rows.failed().count() == 20)
    broken.unlink()
    in_order = {key: list(range(key, 200, 20)) for key in range(20)}

    assert operations.retry(rows.all()) == 20
    wait_for_deliveries(200)
    assert by_key(broker.arrivals) == in_order

    assert operations.replay(rows.all()) == 200
    wait_for_deliveries(200)
    first, again = broker.arrivals[:200], broker.arrivals[200:]
    assert by_key(again) == in_order
    assert {arrival["id"] for arrival in again} == {arrival["id"] for arrival in first}


def test_discarding_a_keys_queue_sends_none_of_it_and_frees_what_is_left(transactional_db, broker, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 5)
    exits = []

    def dispatch(_=None):
        exits.append(manage("outbox_dispatch", "--once").code)

    commit([Parcel(0, "permanent"), *map(Parcel, range(1, 31))], key="k")
    dispatch()
    assert rows.filter(phase=Phase.HELD).count() == 30
    doomed = rows.exclude(id=rows.latest("id").id)

    # After each batch, a dispatcher takes whatever that batch has set free.
    assert operations.discard.run(doomed, Actor("ann", "python"), on_batch=dispatch) == 30

    assert exits == [0] * 7
    assert broker.numbers == [30]


@pytest.mark.slow
def test_a_batch_waits_for_a_lock_that_is_held_past_the_databases_own_timeout(transactional_db):
    OutboxMessageFactory(failed=True)
    locked = threading.Event()

    def hold():
        with (store := Store.using("default")).transaction():
            store.lock_destination("local")
            locked.set()
            time.sleep(6 if connection.vendor == "sqlite" else 3)
        connections.close_all()

    (holder := threading.Thread(target=hold)).start()
    assert locked.wait(10)
    try:
        assert operations.retry(rows.all()) == 1
    finally:
        holder.join()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "command"),
    [
        ("failed", ["outbox_retry", "--all"]),
        ("failed", ["outbox_discard", "--all", "--noinput"]),
        ("delivered", ["outbox_replay", "--all"]),
        ("delivered", ["outbox_prune", "--older-than", "0s", "--noinput"]),
    ],
)
def test_a_hundred_thousand_rows_take_linear_time(transactional_db, shape, command):
    def seconds_for(count):
        # With a thousand keys a batch writes up to a thousand index pages, which only the large table has.
        fill(count, shape, keys=50)
        started = time.monotonic()
        assert manage(*command, "--json").json["count"] == count
        return time.monotonic() - started

    small = seconds_for(10_000)
    Store.using("default").run(f"DELETE FROM {rows.model._meta.db_table}")
    large = seconds_for(100_000)

    print(f"10,000 rows: {small:.2f} s; 100,000 rows: {large:.2f} s")
    # Quadratic work would take a hundred times as long.
    assert large < min(60, 35 * small)
