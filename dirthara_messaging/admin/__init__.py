"""The outbox in Django's admin. Only `django.contrib.admin` imports this package."""

from django.contrib import admin

from ..models import OutboxDestination, OutboxMessage
from .model_admins import OutboxMessageAdmin, OutboxOverviewAdmin

__all__ = ["OutboxMessageAdmin", "OutboxOverviewAdmin", "register"]


def register(site: admin.AdminSite) -> None:
    """Add the outbox's pages to a site. The default site already has them."""
    site.register(OutboxMessage, OutboxMessageAdmin)
    site.register(OutboxDestination, OutboxOverviewAdmin)


register(admin.site)
