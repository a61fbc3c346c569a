from contextlib import contextmanager
from contextvars import ContextVar

import pytest

_tenant = ContextVar("tenant", default=None)


@pytest.fixture
def as_tenant(configure):
    """Sets TENANT. Inside `with as_tenant(value)` that function returns the value."""
    configure(TENANT=lambda: _tenant.get())

    @contextmanager
    def as_tenant(value):
        token = _tenant.set(value)
        try:
            yield
        finally:
            _tenant.reset(token)

    return as_tenant
