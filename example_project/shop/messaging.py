"""The shop's handlers. This module is imported at start-up because of its name."""

from django.utils import timezone

from dirthara_messaging import message_handler, publish
from dirthara_messaging.cqrs import command_handler, projection_handler, query_handler
from dirthara_messaging.transports import Envelope

from . import services
from .messages import OrderPlaced, PlaceOrder, RecentOrders, SendReceipt
from .models import PRICES, Order, OrderSummary, Product


@command_handler
def place_order(command: PlaceOrder) -> Order:
    order = Order(email=command.email, product=command.product, quantity=command.quantity)
    order.total = PRICES[command.product] * command.quantity
    order.record_event(OrderPlaced(order.reference, order.product, order.quantity, order.total))
    order.save()
    publish(SendReceipt(order.reference))
    # If this raises, the order, its event and its receipt are all rolled back.
    services.charge_card(order.total)
    return order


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
