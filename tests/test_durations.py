"""Every call that takes a length of time reads it in the same way."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import transaction

from dirthara_messaging import Snooze, outbox
from dirthara_messaging.exceptions import InvalidOption, RetryLater
from dirthara_messaging.testing import drain_outbox
from tests.support.outbox import effects
from tests.testapp.messages import Job

pytestmark = pytest.mark.django_db


def publish(**options):
    with transaction.atomic():
        outbox.publish(Job(1), **options)


@pytest.mark.parametrize("hour", [3600, " 3600 ", Decimal(3600), timedelta(hours=1)])
def test_each_spelling_means_the_same(hour):
    assert Snooze(hour).seconds == RetryLater(hour).seconds == 3600
    publish(delay=hour)
    publish(delay=86_400, replace_key="k", max_delay=hour)
    drain_outbox(advance=3000)
    assert effects() == []
    drain_outbox(advance=hour)
    assert effects() == [1, 1]


@pytest.mark.parametrize(
    "wrong", ["soon", "", "1,5", True, [], float("nan"), float("inf"), pytest.param(10**400, id="huge")]
)
@pytest.mark.parametrize(
    "call",
    [
        Snooze,
        RetryLater,
        drain_outbox,
        lambda value: publish(delay=value),
        lambda value: publish(replace_key="k", max_delay=value),
    ],
)
def test_anything_else_is_refused(call, wrong):
    with pytest.raises(InvalidOption, match="takes a timedelta or a"):
        call(wrong)
