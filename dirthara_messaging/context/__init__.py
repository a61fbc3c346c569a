"""What travels with a message from its publisher to its handler: the tenant, and what middleware adds."""

from .middleware import Middleware, get_middleware
from .tenants import current_tenant, has_tenants, in_tenant

__all__ = ["Middleware", "current_tenant", "get_middleware", "has_tenants", "in_tenant"]
