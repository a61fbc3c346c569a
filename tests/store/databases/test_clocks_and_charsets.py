"""Times come from the database's clock in UTC, and text is stored exactly, however either side is set up."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.utils import timezone

from dirthara_messaging.store import Store
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.testing import drain_outbox
from tests.support.databases import default_database, private_database
from tests.support.outbox import commit, rows
from tests.testapp.messages import Parcel

HOUR = timedelta(hours=1)


def assert_times_are_right(broker, spawn, dispatch=("outbox_dispatch", "--once"), **overrides):
    def is_now(moment):
        return abs(moment.astimezone(UTC) - datetime.now(UTC)) < timedelta(minutes=2)

    commit([Parcel(0)])
    leased = Claimer(Scope("remote"), "tests", "worker", HOUR.seconds).claim(Store.using("default"), 1)
    commit([Parcel(1), Parcel(2, "later 3600")])
    commit([Parcel(3)], delay=HOUR)
    commit([Parcel(4)], at=datetime.now(UTC) + HOUR)
    commit([Parcel(5)], at=timezone.now() - HOUR)

    assert spawn(*dispatch, **overrides).wait(60) == 0

    assert broker.numbers == [1, 5]
    assert is_now(leased.envelopes[0].created_at)
    assert is_now(rows.processing().get().lease_until.astimezone(UTC) - HOUR)
    assert [is_now(row.due_at.astimezone(UTC) - HOUR) for row in rows.pending()] == [True] * 3
    assert [is_now(row.created_at) and is_now(row.delivered_at) for row in rows.delivered()] == [True] * 2


def test_with_use_tz_off(broker, spawn, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Kathmandu"
    with default_database():
        assert_times_are_right(broker, spawn, USE_TZ=False, TIME_ZONE="America/Lima")


def test_with_a_time_zone_on_the_connection(broker, spawn):
    options = {"init_command": "SET time_zone = '+09:00'"} if connection.vendor == "mysql" else {}
    with default_database(TIME_ZONE="Asia/Tokyo", OPTIONS=options):
        assert_times_are_right(broker, spawn)


@pytest.mark.parametrize("days", [-400, 400])
def test_with_a_dispatcher_whose_clock_is_wrong(broker, spawn, days):
    script = f"""
import time_machine
from datetime import UTC, datetime, timedelta
from django.core.management import call_command
with time_machine.travel(datetime.now(UTC) + timedelta(days={days})):
    call_command("outbox_dispatch", "--once")
"""
    assert_times_are_right(broker, spawn, ("shell", "--command", script))


@contextmanager
def unusual_server():
    if connection.vendor == "mysql":
        settings = {"default_time_zone": "-08:00", "character_set_server": "latin1", "sql_mode": ""}
    else:
        settings = {"timezone": "America/Los_Angeles", "datestyle": "ISO,DMY"}
    with private_database(**settings):
        yield


@pytest.mark.slow
@pytest.mark.service("private-db")
@pytest.mark.only_on("postgresql", "mysql")
def test_on_a_server_in_another_zone_and_character_set(broker, spawn):
    keys = ["abc", "ABC", "abc ", "äbc", "日本🙂"]
    with unusual_server():
        assert_times_are_right(broker, spawn)
        rows.all().delete()
        for key in keys:
            commit([Parcel(0, key)], key=key, headers={key: key})

        assert [(each.key, each.headers, each.key.encode() in each.payload) for each in drain_outbox()] == [
            (key, {key: key}, True) for key in keys
        ]
        assert len({row.lane for row in rows.all()}) == len(keys)
