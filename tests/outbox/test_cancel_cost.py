"""What cancel and replace cost, counted by the database itself, and under the project's own planner settings."""

import pytest
from django.db import connection, transaction

from dirthara_messaging import outbox
from dirthara_messaging.schema import replace_lane_of
from tests.store.test_big_tables import CountingStore
from tests.support.bulk import analyze, fill
from tests.support.outbox import rows
from tests.testapp.messages import Parcel

pytestmark = pytest.mark.django_db(transaction=True)

# A key for each measurement, because MariaDB counts the deleted rows that it has not purged yet.
KEYS = ("small", "stale", "analyzed")


def cost(key):
    store = CountingStore(connection)
    with transaction.atomic(), store.transaction():
        outbox.publish(Parcel(1), replace_key=key, delay=60)
        outbox.publish(Parcel(2), replace_key=key, delay=60, max_delay=600)
        assert outbox.cancel(Parcel, replace_key=key)
        assert outbox.cancel(outbox.publish(Parcel(3), replace_key=key))
    return store.work


def grow(count):
    """Each key gets a delivered history, and as many rows wait under another key."""
    for key in KEYS:
        fill(count // 4)
        rows.filter(lane=None).update(lane=replace_lane_of("testapp.Parcel", key), replace_key=key)
    fill(count // 4, "due", keys=1)


@pytest.mark.parametrize("rows_when_analyzed", [4, 200])
def test_the_cost_does_not_grow_with_the_table_or_the_history_of_the_key(rows_when_analyzed):
    grow(rows_when_analyzed)
    analyze()
    grow(600)
    small = cost("small")

    grow(12_000)
    with_stale_statistics = cost("stale")
    analyze()

    assert 0 < max(with_stale_statistics, cost("analyzed")) <= 2 * small
