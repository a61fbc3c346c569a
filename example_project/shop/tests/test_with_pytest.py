"""The testing kit's fixtures, with pytest-django."""

import json
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest

from dirthara_messaging.cqrs import command_bus, query_bus

from ..messages import OrderPlaced, PlaceOrder, RecentOrders, SendReceipt
from ..messaging import summarize_order
from ..services import MailDeferred

pytestmark = pytest.mark.django_db


def place(email="mug@shop.example"):
    return command_bus.dispatch(PlaceOrder(uuid4(), email, "mug", 1))


def test_an_order_asks_for_one_receipt(fake_messages):
    order = place()

    assert fake_messages.published_of(SendReceipt) == [SendReceipt(order.reference)]


def test_the_warehouse_hears_of_the_order(drain_outbox):
    order = place()

    [envelope] = drain_outbox()
    assert (envelope.destination, envelope.name) == ("warehouse", "shop.order_placed")
    assert json.loads(envelope.payload)["reference"] == str(order.reference)


def test_a_deferred_receipt_goes_on_the_retry(drain_outbox):
    order = place("mug@greylist.example")
    with pytest.raises(MailDeferred):
        drain_outbox()

    drain_outbox(advance=timedelta(minutes=1))
    order.refresh_from_db()
    assert order.receipt_sent_at


def test_replaying_an_event_keeps_one_summary():
    event = OrderPlaced(uuid4(), "mug", 1, Decimal(12))
    summarize_order(event)
    summarize_order(event)

    assert [summary.description for summary in query_bus.ask(RecentOrders())] == ["1 x Stoneware mug"]
