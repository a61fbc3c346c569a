"""From a button in Chromium, through a real dispatcher, to a real Redis stream."""

import json

import pytest
from django.db import transaction
from playwright.sync_api import expect

from dirthara_messaging import outbox
from dirthara_messaging.models import OutboxMessage
from tests.support.browser import log_in
from tests.testapp.messages import Parcel
from tests.transports.streams import RedisStream

from .pages import row_url

pytestmark = pytest.mark.service("browser", "redis")


def test_a_replayed_row_reaches_the_broker_again_unchanged(page, live_server, admin_user, configure, spawn):
    with RedisStream() as stream:
        configure(DESTINATIONS={"remote": stream.destination()})
        with transaction.atomic():
            outbox.publish(Parcel(1), key="order-1")
            outbox.publish(Parcel(2), key="order-2")
        assert spawn("outbox_dispatch", "--once").wait(60) == 0
        sent = {event["partitionkey"]: event for event in map(json.loads, stream.take())}

        log_in(page, live_server.url, "admin", "password")
        page.goto(live_server.url + row_url(OutboxMessage.objects.get(key="order-2")))
        page.get_by_role("button", name="Replay").click()
        expect(page.locator(".messagelist")).to_contain_text("1 row will be sent again.")
        assert spawn("outbox_dispatch", "--once").wait(60) == 0

        assert [json.loads(body) for body in stream.take()] == [sent["order-2"]]
    page.reload()
    expect(page.locator("#content h1")).to_contain_text("Delivered")
