"""An order's reminder, payment and refund."""

from datetime import timedelta
from unittest import mock
from uuid import uuid4

import pytest

from dirthara_messaging import operations
from dirthara_messaging.cqrs import command_bus
from dirthara_messaging.models import OutboxMessage

from .. import services
from ..messages import PayOrder, PlaceOrder
from ..models import Order, Status

pytestmark = pytest.mark.django_db

LATER = timedelta(hours=1)
reminders = OutboxMessage.objects.filter(name="shop.RemindToPay")


def place(product="tea", quantity=1, *, pay_later=True):
    return command_bus.dispatch(PlaceOrder(uuid4(), "ann@shop.example", product, quantity, pay_later))


def state_of(order):
    order.refresh_from_db()
    return order.status, order.reminded_at is not None


def test_an_unpaid_order_is_reminded_when_its_time_has_come_and_can_still_be_paid(drain_outbox, settings):
    settings.REMIND_AFTER = LATER
    order = place()
    drain_outbox()
    assert state_of(order) == (Status.UNPAID, False)

    drain_outbox(advance=LATER)
    assert state_of(order) == (Status.UNPAID, True)

    command_bus.dispatch(PayOrder(order.reference))
    drain_outbox()
    assert state_of(order) == (Status.SHIPPED, True)


def test_paying_cancels_that_orders_reminder_and_charges_once(drain_outbox):
    paid, unpaid = place(), place()
    with mock.patch.object(services, "charge_card") as charge_card:
        command_bus.dispatch(PayOrder(paid.reference))
        command_bus.dispatch(PayOrder(paid.reference))
    assert (charge_card.call_count, reminders.count()) == (1, 1)

    drain_outbox(advance=LATER)
    assert (state_of(paid), state_of(unpaid)) == ((Status.SHIPPED, False), (Status.UNPAID, True))


def test_a_cancel_that_comes_too_late_still_sends_no_reminder(drain_outbox):
    first, second = place(), place()

    def pay_the_second(*arguments):
        """The dispatcher has taken both reminders, and is sending the first."""
        command_bus.dispatch(PayOrder(second.reference))

    with mock.patch.object(services, "send_mail", pay_the_second):
        drain_outbox(advance=LATER)

    assert reminders.delivered().count() == 2
    assert (state_of(first), state_of(second)) == ((Status.UNPAID, True), (Status.SHIPPED, False))


def test_a_declined_payment_keeps_the_reminder(client):
    order = place("pot", 20)

    assert "declined" in client.post(f"/orders/{order.reference}/pay/").text
    assert (state_of(order), reminders.pending().count()) == ((Status.UNPAID, False), 1)
    assert client.post(f"/orders/{uuid4()}/pay/").status_code == 404


def test_the_couriers_last_refusal_refunds_and_the_order_then_never_ships(drain_outbox):
    order = place("pot", pay_later=False)
    with mock.patch.object(services, "refund_card") as refund_card:
        for _ in range(2):
            assert state_of(order) == (Status.PAID, False)
            with pytest.raises(services.CourierRefused):
                drain_outbox(advance=LATER)
        drain_outbox()
    refund_card.assert_called_once_with(order.total, idempotency_key=str(order.reference))

    # An operator retries the failed row after the courier has bought a bigger van.
    with mock.patch.object(services, "book_courier") as book_courier:
        assert operations.retry(OutboxMessage.objects.failed(), force=True) == 1
        drain_outbox()
    assert (book_courier.called, Order.objects.get().status) == (False, Status.REFUNDED)
