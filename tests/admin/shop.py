"""A believable outbox on a bad night, for looking at the pages."""

import json
import random
from datetime import timedelta

from django.utils import timezone

from dirthara_messaging.envelope import new_message_id
from dirthara_messaging.models import OutboxDestination, OutboxMessage
from dirthara_messaging.testing.factories import OutboxMessageFactory

TRACEBACK = """shop.tax.UnknownRate: no VAT rate for order {0} to country XI

Traceback (most recent call last):
  File "/app/shop/messaging.py", line 41, in send_receipt
    lines = [price_line(line, order.country) for line in order.lines.all()]
  File "/app/shop/tax.py", line 18, in price_line
    raise UnknownRate(f"no VAT rate for order {{line.order_id}} to country {{country}}")
shop.tax.UnknownRate: no VAT rate for order {0} to country XI"""
SETTINGS = {
    "ROUTES": {"tests.testapp.messages.Job": {"TO": "local", "NAME": "shop.SendReceipt"}},
    "DESTINATIONS": {name: {"TRANSPORT": "log"} for name in ("analytics", "billing", "partner")},
}


def stock():
    """Return a failed row that blocks its key."""
    chance, now, rows = random.Random(3), timezone.now(), []

    def add(name, destination, order, minutes_ago, **fields):
        due = now - timedelta(minutes=minutes_ago)
        payload = {"order_id": order, "email": "customer@example.com", "total": "84.50", "currency": "EUR"}
        fields = {"key": f"order-{order}", "payload": json.dumps(payload), "created_at": min(due, now)} | fields
        if fields.get("delivered"):
            fields["delivered_at"] = due
        rows.append(OutboxMessageFactory.build(name=f"shop.{name}", destination=destination, due_at=due, **fields))
        return rows[-1]

    for order in range(48_000, 49_100):
        minutes = chance.triangular(0, 75, 35)
        add("OrderPlaced", "analytics", order, minutes, delivered=True)
        add("SendReceipt", "local", order, minutes, delivered=True)
        if minutes > 12:
            add("GenerateInvoice", "billing", order, minutes, delivered=True)
        else:
            add("GenerateInvoice", "billing", order, minutes)
        if order % 5 == 0:
            add("SendReceipt", "local", order, -1_440 + minutes, key=None)
    for order in range(49_200, 49_206):
        add("OrderPlaced", "analytics", order, 0.01, processing=True, worker="web-2:311")
    for order in range(49_300, 49_303):
        error = "shop.partner.Refused: partner.example.com answered 422"
        add("OrderShipped", "partner", order, -4, attempts=5, last_error=error)
    for order in range(49_400, 49_437):
        minutes, cause = chance.uniform(2, 40), new_message_id()
        add("OrderPlaced", "analytics", order, 1_500, delivered=True, message_id=cause)
        headers = {"correlation_id": cause, "causation_id": cause, "tenant": "eu"}
        failure = {"attempts": 13, "last_error": TRACEBACK.format(order), "worker": "web-1:208"}
        failed = add("SendReceipt", "local", order, minutes, failed=True, headers=headers, **failure)
        failed.correlation_id, failed.created_at = cause, now - timedelta(hours=25)
        for _ in range(chance.choice([0, 0, 1, 1, 2, 3, 5]) if order < 49_436 else 7):
            add("SendReceipt", "local", order, minutes / 2, phase=1)
    OutboxMessage.objects.bulk_create(rows, batch_size=500)
    OutboxDestination.objects.create(
        name="billing",
        down_since=now - timedelta(minutes=12),
        last_error="TransportUnavailable: amqp://rabbitmq.internal:5672 refused the connection",
    )
    return OutboxMessage.objects.get(message_id=failed.message_id)
