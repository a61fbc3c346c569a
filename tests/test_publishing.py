import pytest
from django.db import transaction

from dirthara_messaging import get_publisher, outbox, publish
from dirthara_messaging.exceptions import ConfigurationError, RouteNotFound
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.testing import FakeMessagePublisher
from tests.testapp.messages import Job, Parcel

audit = FakeMessagePublisher()


@pytest.fixture
def audited(configure):
    audit.published.clear()
    configure(ROUTES={object: "audit"}, DESTINATIONS={"audit": {"PUBLISHER": f"{__name__}.audit"}})


def test_the_injected_publisher_writes_to_the_outbox(db):
    with transaction.atomic():
        assert get_publisher().publish(Parcel(1)) is None
    assert OutboxMessage.objects.get().destination == "remote"


def test_a_publisher_destination_gets_the_object_at_once_with_no_transaction(audited):
    message = object()
    publish(message)
    assert audit.published == [message]


def test_the_outbox_refuses_a_type_that_goes_to_a_publisher(audited):
    with pytest.raises(ConfigurationError, match="a PUBLISHER, which has no outbox"):
        outbox.publish(object())
    assert audit.published == []


class UrgentJob(Job):
    pass


@pytest.mark.parametrize("send", [publish, outbox.publish])
@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        (3, r'builtins.int has no route. Add it to DIRTHARA_MESSAGING\["ROUTES"\]'),
        (UrgentJob(1), "does not cover its subclasses"),
        (Job, "Publish an instance"),
        ([Job(1)], "publish_many"),
    ],
)
def test_an_unrouted_message_is_refused_with_the_remedy(send, message, remedy):
    with pytest.raises(RouteNotFound, match=remedy):
        send(message)
