"""Rows that come in ahead of one that is under way wait for it, however many they are."""

import pytest
from django.core.management import call_command
from django.db import connection

from dirthara_messaging import operations
from dirthara_messaging.store import Store, repair
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.store.settle import settle
from tests.support.outbox import commit, open_publisher, rows
from tests.testapp.messages import Parcel

pytestmark = pytest.mark.django_db(transaction=True)


def claim(limit):
    claimer = Claimer(Scope("remote"), "tests", "worker", 30)
    while not (taken := claimer.claim(Store(connection), limit)) and claimer.only_held_rows:
        pass
    return taken


def deliver(taken):
    settle(Store(connection), taken, taken.ids, {}, {})
    return taken.ids


@pytest.fixture
def replayed():
    """Ten rows that were replayed while an eleventh of their key was claimed, and that claim."""
    commit(map(Parcel, range(11)), key="k")
    first, running = deliver(claim(10)), claim(1)
    operations.replay(rows.filter(id__in=first))
    return first, running


@pytest.mark.parametrize("limit", [1, 3, 500])
def test_replayed_rows_wait_and_other_keys_do_not(replayed, limit):
    first, running = replayed
    commit([Parcel(0)], key="other")
    assert deliver(claim(limit)) == [rows.latest("id").id]
    assert claim(limit) is None
    deliver(running)
    # The eleventh goes again, so that the key ends on it.
    assert deliver(claim(500)) == first + running.ids


def test_they_wait_no_longer_than_its_lease(replayed):
    repair.pass_time(Store(connection), 31)
    assert claim(500).ids == replayed[0] + replayed[1].ids


@pytest.mark.only_on("postgresql", "mysql")
def test_a_row_that_commits_late_waits():
    with open_publisher(Parcel(0), key="k"):
        commit([Parcel(1)], key="k")
        running = claim(1)
    assert claim(500) is None
    deliver(running)
    assert claim(500).ids == [rows.earliest("id").id]


def test_a_worker_does_not_look_up_the_rows_that_it_has_settled(broker, configure, monkeypatch):
    statements, read = [], Store.rows
    monkeypatch.setattr(Store, "rows", lambda store, sql, params=(): statements.append(sql) or read(store, sql, params))
    configure(BATCH_SIZE=1, CONCURRENCY=1)
    commit(map(Parcel, range(3)), key="k")
    call_command("outbox_dispatch", once=True, verbosity=0)
    assert broker.numbers == [0, 1, 2]
    assert not [sql for sql in statements if sql.startswith("SELECT lease_token, lane")]
