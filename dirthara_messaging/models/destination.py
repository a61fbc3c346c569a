from django.db import models
from django.utils.translation import gettext_lazy as _

from .. import schema
from .fields import EmptyText, ExactCharField, ExactTextField, UTCDateTimeField


class OutboxDestination(models.Model):
    """What dispatchers last saw of a destination. Its row lock guards the order of its keys."""

    name = ExactCharField(primary_key=True, max_length=schema.MAX_DESTINATION_LENGTH)
    down_since = UTCDateTimeField(null=True, blank=True)
    # Delivered rows up to this time may be gone, so the table no longer shows all that the destination has had.
    pruned_until = UTCDateTimeField(null=True, blank=True)
    # Counts each time that delivered rows went back into their lanes, under their old ids.
    replays = models.BigIntegerField(db_default=0)
    # JSON: the ids of the keyed rows of each claim that may not be settled yet, by its token.
    keyed_claims = ExactTextField(db_default=EmptyText(), blank=True)
    last_error = ExactTextField(db_default=EmptyText(), blank=True)

    class Meta:
        db_table = schema.DESTINATION_TABLE
        verbose_name = _("outbox destination")
        # The admin lists this model only to give the overview an entry.
        verbose_name_plural = _("outbox overview")
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.name)
