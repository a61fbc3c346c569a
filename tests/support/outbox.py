"""Short ways to fill and read the outbox."""

from django.db import transaction

from dirthara_messaging import outbox
from dirthara_messaging.models import OutboxMessage
from tests.testapp.models import Effect

from .waiting import wait_until

rows = OutboxMessage.objects


def commit(messages, **options):
    with transaction.atomic():
        outbox.publish_many(messages, **options)


def effects():
    return list(Effect.objects.order_by("id").values_list("number", flat=True))


def wait_for_deliveries(count, timeout=60):
    wait_until(lambda: rows.delivered().count() == count, timeout, f"{count} deliveries")
