"""Held rows whose head was removed by something that woke nobody, such as a direct DELETE."""

import json
from contextlib import closing

import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dirthara_messaging.schema import MESSAGE_TABLE, Phase
from dirthara_messaging.store import Store, stranded
from dirthara_messaging.testing import drain_outbox
from tests.support.bulk import fill
from tests.support.outbox import commit, rows, wait_for_deliveries
from tests.support.waiting import wait_until
from tests.testapp.messages import Parcel

pytestmark = pytest.mark.django_db(transaction=True)

# What someone does to a key of four rows whose first has failed, and the rows that must then arrive.
CHANGES = {
    "delete with the ORM": (lambda: rows.failed().delete(), [1, 2, 3]),
    "delete with SQL": (lambda: Store(connection).run(f"DELETE FROM {MESSAGE_TABLE} WHERE phase = 2"), [1, 2, 3]),
    "delete two": (lambda: rows.filter(id__lte=rows.failed().get().id + 1).delete(), [2, 3]),
    "mark as delivered": (lambda: rows.failed().update(phase=Phase.DELIVERED), [1, 2, 3]),
    "take out of the order": (lambda: rows.failed().update(in_order=False), [1, 2, 3]),
    "move elsewhere": (lambda: rows.failed().update(destination="elsewhere"), [1, 2, 3]),
    "clear the held rows' key": (lambda: rows.pending().update(key=None, lane=None), [1, 2, 3]),
    "free the last row": (lambda: rows.filter(id=rows.latest("id").id).update(in_order=False), [3]),
    "nothing": (lambda: None, []),
}


def dispatch():
    call_command("outbox_dispatch", once=True, verbosity=0)


def block(key="k"):
    commit([Parcel(0, "permanent"), Parcel(1), Parcel(2), Parcel(3)], key=key)


def new_finder():
    return stranded.StrandedRows(["local", "remote"], Store(connection).lend)


def test_drain_outbox_delivers_them_too(broker):
    block()
    dispatch()
    rows.failed().delete()
    assert [json.loads(envelope.payload)["number"] for envelope in drain_outbox()] == [1, 2, 3]


@pytest.mark.parametrize("name", CHANGES)
def test_once_delivers_what_a_direct_change_left_held(broker, name):
    change, arriving = CHANGES[name]
    block()
    dispatch()
    assert rows.filter(phase=Phase.HELD).count() == 3
    change()
    dispatch()
    assert broker.numbers == arriving


def test_a_row_that_was_marked_as_delivered_is_not_sent_with_its_keys_next(broker):
    commit([Parcel(0)], key="k")
    rows.update(phase=Phase.DELIVERED)
    commit([Parcel(1)], key="k")
    dispatch()
    assert broker.numbers == [1]


def test_a_running_dispatcher_delivers_them_without_a_poll(broker, configure, spawn):
    configure(LEASE_SECONDS=1, POLL_SECONDS=3_600)
    block()
    spawn("outbox_dispatch")
    wait_until(lambda: rows.filter(phase=Phase.HELD).count() == 3)
    rows.failed().delete()
    wait_for_deliveries(3, timeout=12)
    assert broker.numbers == [1, 2, 3]


@pytest.fixture
def long_queue(monkeypatch):
    """1,000 rows held behind one key, which is a hundred pages."""
    monkeypatch.setattr(stranded, "PAGE_ROWS", 10)
    fill(1, "failed", keys=1)
    fill(1_000, "held", keys=1)


def strand(place):
    """Give one of the long queue's rows a key of its own."""
    row = list(rows.filter(phase=Phase.HELD).order_by("id"))[place]
    rows.filter(id=row.id).update(lane=row.id)
    return row.id


def woken():
    return list(rows.filter(phase=Phase.READY).values_list("id", flat=True))


def test_the_first_check_finds_a_row_anywhere_in_a_long_queue(long_queue):
    row_id = strand(500)
    assert (new_finder().wake(), woken()) == ({"remote"}, [row_id])


def test_later_checks_cover_each_known_key_but_read_only_some_of_the_rows(long_queue):
    head, behind = strand(700), strand(701)
    rows.filter(id__in=[head, behind]).update(lane=1)
    rows.filter(id=head).update(phase=Phase.FAILED)
    finder = new_finder()
    assert not finder.wake()
    rows.filter(id=head).delete()
    fill(30, "held", keys=1, spread=0)
    newest = strand(-25)

    with CaptureQueriesContext(connection) as queries:
        finder.wake()

    assert sorted(woken()) == [behind, newest]
    assert sum("LIMIT 10" in query["sql"] for query in queries) == stranded.OLD_PAGES_PER_CHECK + 4


def test_later_checks_come_round_to_every_row(long_queue):
    finder = new_finder()
    finder.wake()
    row_id = strand(900)
    for _ in range(100 // stranded.OLD_PAGES_PER_CHECK + 1):
        finder.wake()
    assert woken() == [row_id]


@pytest.mark.only_on("sqlite")
def test_a_check_that_finds_nothing_takes_no_write_lock(long_queue):
    with closing(connection.copy()) as writer, writer.cursor() as cursor:
        cursor.execute("BEGIN IMMEDIATE")
        assert not new_finder().wake()
