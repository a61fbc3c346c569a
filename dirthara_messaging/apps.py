from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _

from .schema import APP_LABEL


class MessagingConfig(AppConfig):
    name = APP_LABEL
    verbose_name = _("Messaging")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import checks  # noqa: F401
        from .cqrs.checks import validate_handlers
        from .registry import discover
        from .registry.handlers import handlers_by_destination

        discover()
        # Reads every handler's annotation, so that a mistake in one stops start-up.
        handlers_by_destination()
        validate_handlers()
