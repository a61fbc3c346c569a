"""A row that turns up below the ids that a claimer has passed still holds its key."""

from contextlib import ExitStack

import pytest
from django.db import connection

from dirthara_messaging import operations
from dirthara_messaging.schema import MESSAGE_TABLE, Phase
from dirthara_messaging.store import Store
from dirthara_messaging.store.bookmarks import LaneBookmarks
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.store.settle import Failure, settle
from tests.support.outbox import commit, open_publisher, rows
from tests.testapp.messages import Parcel

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.only_on("postgresql")]


@pytest.fixture
def claimer(monkeypatch):
    monkeypatch.setattr(LaneBookmarks, "ROWS_PER_CHECK", 1)
    return Claimer(Scope("remote"), "tests", "worker", 30)


def deliver_some(claimer):
    """One at a time, so that the bookmark has many chances to rise. Returns the last bookmark."""
    for number in range(6):
        commit([Parcel(number)], key="k")
        claim = claimer.claim(Store(connection), 10)
        settle(Store(connection), claim, claim.ids, {}, {})
    return max(claim.lane_bookmarks.values(), default=0)


def fail_the_head_elsewhere():
    claim = Claimer(Scope("remote"), "tests", "other", 30).claim(Store(connection), 1)
    settle(Store(connection), claim, [], {claim.ids[0]: Failure("error", None)}, {})


def assert_the_key_is_held(claimer):
    commit([Parcel(99)], key="k")
    assert claimer.claim(Store(connection), 10) is None
    assert rows.latest("id").phase == Phase.HELD


def test_a_row_that_commits_late(claimer):
    assert deliver_some(claimer)
    with open_publisher(Parcel(-1), key="k"):
        bookmark = deliver_some(claimer)
    assert bookmark <= rows.pending().get().id
    fail_the_head_elsewhere()
    assert_the_key_is_held(claimer)


def test_the_bookmark_rises_although_some_publisher_is_always_open(claimer):
    with ExitStack() as first:
        first.enter_context(open_publisher(Parcel(-1), key="k"))
        assert not deliver_some(claimer)
        with open_publisher(Parcel(-1), key="k"):
            first.close()
            assert deliver_some(claimer)


def test_a_row_that_is_replayed(claimer):
    assert deliver_some(claimer) > rows.earliest("id").id
    operations.replay(rows.order_by("id")[:1])
    fail_the_head_elsewhere()
    assert_the_key_is_held(claimer)


def test_a_row_of_a_table_whose_ids_began_again(claimer):
    bookmark = deliver_some(claimer)
    assert bookmark > 1
    Store(connection).run(f"TRUNCATE {MESSAGE_TABLE} RESTART IDENTITY")
    commit([Parcel(0)], key="k")
    fail_the_head_elsewhere()
    Store(connection).run(f"ALTER TABLE {MESSAGE_TABLE} ALTER id RESTART {bookmark + 100}")
    assert_the_key_is_held(claimer)


def test_a_row_that_was_put_back_by_hand_is_delivered(claimer):
    oldest = deliver_some(claimer) and rows.earliest("id").id
    rows.filter(pk=oldest).update(phase=Phase.READY, in_order=True, delivered_at=None)
    assert claimer.claim(Store(connection), 10).ids == [oldest]
