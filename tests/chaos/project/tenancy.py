"""Two tenants and work with none. All three use the same names for their keys."""

from contextlib import contextmanager
from contextvars import ContextVar

from django.db import connection

from dirthara_messaging.context import current_tenant

TENANTS = [None, "acme", "globex"]

# Only publishers set the first, so a handler has its tenant from its row. Only the middleware sets the second.
publishing_for = ContextVar("publishing_for", default=None)
_carried = ContextVar("carried", default="the middleware did not run")


def tenant():
    return publishing_for.get()


class Carrier:
    """Middleware that carries the tenant a second way, in a header."""

    def on_publish(self, message, headers):
        headers["carried"] = tenant() or ""

    @contextmanager
    def around_handler(self, envelope):
        token = _carried.set(envelope.headers["carried"] or None)
        try:
            yield
        finally:
            _carried.reset(token)


def seen_by_handler():
    return [current_tenant(connection), _carried.get()]
