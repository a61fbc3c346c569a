from datetime import timedelta

import pytest
from django.utils import timezone

from dirthara_messaging.models import OutboxDestination, OutboxMessage
from dirthara_messaging.operations.overview import read_overview
from dirthara_messaging.operations.reader import Count, reading
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.bulk import fill
from tests.testapp.messages import Job

pytestmark = pytest.mark.django_db


def backlogs(**options):
    with reading("default") as reader:
        return read_overview(reader, **options).backlogs


def backlog(name, **options):
    return next(each for each in backlogs(**options) if each.destination == name)


def test_each_unfinished_row_is_in_one_figure():
    for count, shape in enumerate(["due", "scheduled", "failed", "held", "delivered"], start=3):
        fill(count, shape, keys=2)
    OutboxMessageFactory(destination="remote", processing=True)
    OutboxMessageFactory(destination="remote", stale=True)

    found = backlog("remote")

    figures = [found.counts[state] for state in ("due", "scheduled", "failed", "held", "processing", "stale")]
    assert figures == [Count(3), Count(4), Count(5), Count(6), Count(2), Count(1)]
    assert timedelta(hours=1) <= found.oldest_due_age < timedelta(hours=1, minutes=2)


def test_counts_stop_at_the_limit():
    fill(10, "due"), fill(11, "failed")
    OutboxMessageFactory.create_batch(2, destination="remote", processing=True)

    found = backlog("remote", limit=10)

    assert (str(found.counts["due"]), str(found.counts["failed"]), str(found.counts["processing"])) == (
        "10",
        "10+",
        "2",
    )


def test_the_claims_of_many_workers_are_all_counted():
    fill(3_000, "due")
    OutboxMessage.objects.update(lease_token=1, lease_until=timezone.now() + timedelta(hours=1))

    assert (backlog("remote").counts["processing"], backlog("remote").counts["due"]) == (Count(3_000), Count(0))


def test_a_row_in_hand_is_not_overdue():
    OutboxMessageFactory(destination="remote", processing=True)

    assert backlog("remote").oldest_due_age is None


def test_destinations_that_only_the_table_knows_are_listed_while_they_have_unfinished_rows():
    fill(2, "failed", destination="gone"), fill(2, "scheduled", destination="Gone"), fill(2, destination="done")

    listed = {each.destination: each.known for each in backlogs()}

    assert listed.items() >= {"Gone": False, "gone": False, "local": True, "remote": True}.items()
    assert "done" not in listed


def test_rows_that_no_handler_knows_are_counted():
    OutboxMessageFactory(message=Job(1))
    OutboxMessageFactory(message=Job(2), version=2)
    OutboxMessageFactory(name="newer.Job")

    assert (backlog("local").counts["due"], backlog("local").counts["unhandled"]) == (Count(3), Count(2))


def test_a_destination_is_down_only_while_rows_wait_for_it():
    OutboxDestination.objects.create(name="remote", down_since=timezone.now(), last_error="refused")
    assert (backlog("remote").down_since, backlog("remote").last_error) == (None, "refused")

    fill(1, "due")
    assert backlog("remote").down_since is not None


def test_filled_rows_are_rows_that_a_dispatcher_delivers():
    fill(12, "due", destination="local", name="testapp.Job", keys=5)

    drain_outbox()

    assert OutboxMessage.objects.delivered().count() == 12
