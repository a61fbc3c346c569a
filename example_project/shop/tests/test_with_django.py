"""The testing kit in Django's own TestCase."""

from decimal import Decimal
from uuid import uuid4

from django.test import TestCase

from dirthara_messaging.cqrs import command_bus
from dirthara_messaging.testing import drain_outbox, fake_messages

from ..messages import BookCourier, OrderPlaced, PlaceOrder, SendReceipt
from ..models import Order

FORM = {"email": "tea@shop.example", "product": "tea", "quantity": 2}


class PlacingAnOrder(TestCase):
    def setUp(self):
        self.url = self.client.get("/")["Location"]

    def test_it_announces_the_order_and_asks_for_a_receipt_and_a_courier(self):
        with fake_messages() as fake:
            order = command_bus.dispatch(PlaceOrder(uuid4(), **FORM))

        assert fake.published == [
            OrderPlaced(order.reference, "tea", 2, Decimal(15)),
            SendReceipt(order.reference),
            BookCourier(order.reference),
        ]

    def test_a_double_submit_makes_one_order(self):
        assert self.client.post(self.url, FORM)["Location"] == self.client.post(self.url, FORM)["Location"]
        assert Order.objects.count() == 1

    def test_a_form_that_was_changed_after_sending_asks_before_it_orders_again(self):
        self.client.post(self.url, FORM)

        response = self.client.post(self.url, FORM | {"quantity": 3})
        self.assertContains(response, "already placed an order")
        self.client.post(f"/checkout/{response.context['request_id']}/", FORM | {"quantity": 3})
        assert [order.quantity for order in Order.objects.order_by("id")] == [2, 3]

    def test_the_summary_shows_once_the_projection_has_run(self):
        self.assertContains(self.client.post(self.url, FORM, follow=True), "None yet")
        drain_outbox()
        self.assertContains(self.client.get(self.url), "<td>2 x Jasmine tea</td>", html=True)

    def test_a_declined_card_is_shown_and_leaves_nothing(self):
        self.assertContains(self.client.post(self.url, FORM | {"product": "pot", "quantity": 20}), "declined")
        assert (Order.objects.count(), drain_outbox()) == (0, [])
