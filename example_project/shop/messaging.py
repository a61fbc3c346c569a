"""The shop's handlers. This module is imported at start-up because of its name.

An order is a saga, as in docs/sagas.md: unpaid, with a reminder; then paid; then shipped, or else refunded.
"""

from django.conf import settings
from django.utils import timezone

from dirthara_messaging import message_handler, outbox, publish
from dirthara_messaging.cqrs import command_handler, projection_handler, query_handler
from dirthara_messaging.transports import Envelope

from . import services
from .messages import BookCourier, OrderPlaced, PayOrder, PlaceOrder, RecentOrders, RemindToPay, SendReceipt
from .models import PRICES, Order, OrderSummary, Product, Status


@command_handler
def place_order(command: PlaceOrder) -> Order:
    order = Order(email=command.email, product=command.product, quantity=command.quantity)
    order.total = PRICES[command.product] * command.quantity
    order.record_event(OrderPlaced(order.reference, order.product, order.quantity, order.total))
    order.save()
    if command.pay_later:
        outbox.publish(RemindToPay(order.reference), delay=settings.REMIND_AFTER, replace_key=str(order.reference))
    else:
        take_payment(order)
    return order


@command_handler
def pay_order(command: PayOrder) -> Order:
    order = Order.objects.select_for_update().get(reference=command.reference)
    if order.status == Status.UNPAID:
        outbox.cancel(RemindToPay, replace_key=str(order.reference))
        take_payment(order)
    return order


def take_payment(order: Order) -> None:
    order.status = Status.PAID
    order.save(update_fields=["status"])
    publish(SendReceipt(order.reference))
    publish(BookCourier(order.reference))
    # If this raises, the whole command is rolled back: its rows, its messages and its cancelling.
    services.charge_card(order.total)


@message_handler
def remind_to_pay(message: RemindToPay, envelope: Envelope) -> None:
    # A cancel comes too late once a dispatcher has taken the message. So the order decides, under its lock.
    if order := Order.objects.select_for_update().filter(reference=message.reference, status=Status.UNPAID).first():
        services.send_mail(order.email, f"Please pay {order.total} for {order}", envelope.attempt)
        order.reminded_at = timezone.now()
        order.save(update_fields=["reminded_at"])


def refund(message: BookCourier, envelope: Envelope, error: str) -> None:
    if order := Order.objects.select_for_update().filter(reference=message.reference, status=Status.PAID).first():
        services.refund_card(order.total, idempotency_key=str(order.reference))
        order.status = Status.REFUNDED
        order.save(update_fields=["status"])


@message_handler(atomic=False, retry_schedule=[1], on_failed=refund)
def book_courier(message: BookCourier) -> None:
    """No transaction is open while the courier answers, so a crash can repeat the call."""
    paid = Order.objects.filter(reference=message.reference, status=Status.PAID)
    if order := paid.first():
        services.book_courier(order.product, idempotency_key=str(order.reference))
        paid.update(status=Status.SHIPPED)


@message_handler
def send_receipt(message: SendReceipt, envelope: Envelope) -> None:
    order = Order.objects.get(reference=message.reference)
    services.send_mail(order.email, f"Your receipt for {order}: {order.total}", envelope.attempt)
    order.receipt_sent_at = timezone.now()
    order.save(update_fields=["receipt_sent_at"])


@projection_handler("order_summary")
def summarize_order(event: OrderPlaced) -> None:
    description = f"{event.quantity} x {Product(event.product).label}"
    OrderSummary.objects.update_or_create(
        reference=event.reference, defaults={"description": description, "total": event.total}
    )


@query_handler
def recent_orders(query: RecentOrders) -> list[OrderSummary]:
    return list(OrderSummary.objects.order_by("-id")[: query.limit])
