"""Actions on the rows that real publishers, sources and handlers leave."""

from dataclasses import dataclass

import pytest
from django.db import transaction

from dirthara_messaging import message_handler, operations, outbox
from dirthara_messaging.schema import lane_of
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.transports import Envelope, PermanentFailure
from tests.admin.pages import row_url
from tests.inbox.test_inbox import ListReader, take_in
from tests.management.test_replay import Placed, deploy, give, happen
from tests.support.commands import manage
from tests.support.outbox import effects, rows
from tests.testapp.messages import Job
from tests.transports.helpers import JOBS, event

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.admin.urls")]


@dataclass
class Charge:
    card: str


@pytest.fixture
def refunds(configure):
    """One charge has failed and was refunded."""
    refunded = []

    def refund(charge: Charge, envelope: Envelope, error: str) -> None:
        refunded.append(charge.card)

    @message_handler(retry_schedule=[1, 2], on_failed=refund)
    def charge(charge: Charge) -> None:
        raise PermanentFailure("declined")

    configure(ROUTES={Charge: "local"})
    with transaction.atomic():
        outbox.publish(Charge("4242"), key="ann")
    with pytest.raises(PermanentFailure):
        drain_outbox()
    assert refunded == ["4242"]
    return refunded


def test_erasing_takes_the_copy_of_each_failure(refunds):
    original = rows.failed().get()
    assert (operations.retry(rows.all()), manage("outbox_retry", original.message_id).code) == (0, 0)
    with pytest.raises(PermanentFailure):
        drain_outbox()

    assert (len(refunds), operations.erase(rows.filter(pk=original.pk))) == (2, 3)
    assert not rows.filter(size__gt=0)


def test_a_copy_is_found_by_the_id_of_its_discarded_original(refunds):
    original = rows.failed().get()
    operations.discard(rows.all())
    assert manage("outbox_erase", original.message_id, "--noinput", "--json").json["count"] == 1


def test_a_copy_runs_again_only_when_it_is_named(refunds):
    assert (operations.replay(rows.all()), operations.replay(rows.all(), force=True)) == (0, 1)
    drain_outbox()
    assert refunds == ["4242", "4242"]


def test_the_pages_and_the_routes_show_the_handlers_options(refunds, admin_client):
    page = admin_client.get(row_url(rows.failed().get())).context

    assert (page["most_attempts"], len(page["on_failed_rows"])) == (3, 1)
    assert "retry_schedule=[1.0, 2.0], on_failed=" in manage("messaging_routes").out
    assert '-.->|"on_failed"|' in manage("messaging_routes", "--mermaid").out


def test_an_erased_inbound_message_stays_away_when_the_broker_repeats_it(configure):
    configure(SOURCES={"till": {"TRANSPORT": ListReader, "TYPES": JOBS}})
    bodies = [event(1, subject="ann"), event(2, type="ignored", subject="ann"), b"ann is no JSON"]
    take_in(*bodies)

    assert operations.erase(rows.all(), contains="ann") == 3

    assert take_in(*bodies)["repeated"] == 3
    drain_outbox()
    assert (effects(), rows.filter(size__gt=0).count()) == ([], 0)


def test_of_replayed_messages_with_one_replace_key_only_the_newest_is_sent():
    for number in (1, 2):
        with transaction.atomic():
            outbox.publish(Job(number), key="k", replace_key="doc")
        drain_outbox()

    assert manage("outbox_replay", "--key", "k", "--json").json["count"] == 2

    drain_outbox()
    assert effects() == [1, 2, 2]


def test_a_new_receiver_gets_each_event_in_its_tenant_and_lane(configure):
    for tenant in ("acme", "globex"):
        configure(EVENTS={Placed: {"TO": ["remote"]}}, TENANT=lambda tenant=tenant: tenant)
        happen(1, key="k")
    deploy("new")

    assert (give("new", "--tenant", "globex"), give("new")) == (1, 1)

    given = rows.filter(destination="projection:new").order_by("id").values_list("tenant", "lane")
    assert list(given) == [(tenant, lane_of("k", tenant)) for tenant in ("globex", "acme")]
