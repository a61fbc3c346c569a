"""Short ways to fill and read the outbox."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from django.db import connections, transaction

from dirthara_messaging import outbox
from dirthara_messaging.models import OutboxMessage
from tests.testapp.models import Effect

from .waiting import wait_until

rows = OutboxMessage.objects


def commit(messages, **options):
    with transaction.atomic():
        outbox.publish_many(messages, **options)


@contextmanager
def open_publisher(message, **options):
    """Publish in another thread, whose transaction commits when the block ends."""
    block = transaction.atomic()
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(block.__enter__).result()
        try:
            elsewhere.submit(outbox.publish, message, **options).result()
            yield
        finally:
            elsewhere.submit(block.__exit__, None, None, None).result()
            elsewhere.submit(connections.close_all).result()


def effects():
    return list(Effect.objects.order_by("id").values_list("number", flat=True))


def wait_for_deliveries(count, timeout=60):
    wait_until(lambda: rows.delivered().count() == count, timeout, f"{count} deliveries")
