import json
import os
import uuid
from contextlib import contextmanager

from django.db import transaction

from dirthara_messaging.models import OutboxMessage

REDIS_URL = os.environ.get("REDIS_URL") or "redis://127.0.0.1:6379/0"


def redis_caches():
    backend = "django.core.cache.backends.redis.RedisCache"
    return {"default": {"BACKEND": backend, "LOCATION": REDIS_URL, "KEY_PREFIX": f"test-{uuid.uuid4().hex}"}}


def stored(using="default"):
    """The class name of each row's event, oldest first."""
    return [row.name.rpartition(".")[2] for row in OutboxMessage.objects.using(using).order_by("id")]


def stored_ids():
    return [json.loads(row.payload)["order_id"] for row in OutboxMessage.objects.order_by("id")]


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)
