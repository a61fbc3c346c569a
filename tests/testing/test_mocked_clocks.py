"""Under time-machine and freezegun, messages come due as they would if that time were real."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import freezegun
import pytest
import time_machine
from django.db import transaction
from django.utils import timezone

from dirthara_messaging import message_handler, operations, outbox
from dirthara_messaging.exceptions import PermanentFailure, RetryLater
from dirthara_messaging.testing import drain_outbox
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db

HOUR, MOMENT = timedelta(hours=1), timedelta(milliseconds=1)
OFFSETS = {
    "past": timedelta(days=-2_000),
    "recent": -1.5 * HOUR,
    "present": timedelta(0),
    "future": timedelta(days=2_000),
}


class Remind:
    pass


@pytest.fixture(params=[f"{library} {era}" for library in ("time-machine", "freezegun") for era in OFFSETS])
def mocked(request):
    """A context manager that stops the clock, and gives the function that moves it on."""
    library, era = request.param.split()

    @contextmanager
    def mocked():
        start = datetime.now(UTC).replace(microsecond=123_789) + OFFSETS[era]
        if library == "freezegun":
            with freezegun.freeze_time(start) as clock:
                yield clock.tick
        else:
            with time_machine.travel(start, tick=False) as clock:
                yield clock.shift

    return mocked


def test_at_and_delay_follow_the_clock(mocked):
    with mocked() as shift:
        commit([Job(1)], at=timezone.localtime() + HOUR)
        commit([Job(2)], delay=HOUR)
        commit([Job(3)], at=timezone.now() - HOUR)
        commit([Job(4)])
        drain_outbox()
        shift(HOUR - MOMENT)
        drain_outbox()
        assert sorted(effects()) == [3, 4]

        shift(MOMENT)
        drain_outbox()
        assert effects()[2:] == [1, 2]


def test_advance_adds_to_the_clock(mocked):
    with mocked() as shift:
        commit([Parcel(1)], at=timezone.now() + 3 * HOUR)
        commit([Parcel(2)], delay=3 * HOUR)
        shift(HOUR)
        assert drain_outbox(advance=HOUR) == []
        assert len(drain_outbox(advance=HOUR)) == 2


def test_what_a_handler_publishes_and_its_retries_follow_the_clock(mocked):
    @message_handler
    def remind(message: Remind):
        outbox.publish(Job(1))
        outbox.publish(Job(2, "later 3600"), delay=HOUR)

    with mocked() as shift:
        with transaction.atomic():
            outbox.OutboxPublisher("local").publish(Remind())
        drain_outbox()
        assert effects() == [1]
        for _ in range(2):
            shift(HOUR - MOMENT)
            drain_outbox()
            shift(MOMENT)
            with pytest.raises(RetryLater):
                drain_outbox()


def test_rows_that_the_databases_clock_timed_are_not_stranded(mocked):
    commit([Job(1), Job(2, "permanent")])
    with mocked():
        with pytest.raises(PermanentFailure):
            drain_outbox()
        assert operations.retry(rows.failed()) == 1
        with pytest.raises(PermanentFailure):
            drain_outbox()
    assert effects() == [1]


def test_without_use_tz(mocked, settings):
    settings.USE_TZ = False
    with mocked() as shift:
        commit([Parcel(1)], at=timezone.now() + 24 * HOUR)
        shift(20 * HOUR)
        assert drain_outbox() == []
        shift(8 * HOUR)
        assert len(drain_outbox()) == 1
