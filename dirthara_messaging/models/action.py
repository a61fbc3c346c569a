from django.db import models

from .. import schema
from .fields import ExactCharField, ExactTextField, UTCDateTimeField, UTCNow


class ActionRecord(models.Model):
    """One batch of rows that an operator's action changed."""

    id = models.BigAutoField(primary_key=True)
    created_at = UTCDateTimeField(db_default=UTCNow())
    # Text, and no foreign key: users may be in another database, and a command has none.
    actor = ExactCharField(max_length=schema.MAX_ACTOR_LENGTH)
    via = ExactCharField(max_length=20)
    action = ExactCharField(max_length=20)
    destination = ExactCharField(max_length=schema.MAX_DESTINATION_LENGTH)
    # JSON: for each message name, a list of [row id, message id].
    rows = ExactTextField()
    # The range of those row ids, so that a search for one row reads few of the lists.
    first_id = models.BigIntegerField()
    last_id = models.BigIntegerField()
    # On the first batch of an action in the admin. Being unique, it stops a form that is sent twice.
    form_digest = ExactCharField(max_length=64, null=True, blank=True, unique=True)

    class Meta:
        db_table = schema.ACTION_TABLE
        default_permissions = ()
        indexes = [models.Index(fields=["created_at"], name="dirthara_outbox_action_time")]

    def __str__(self) -> str:
        return f"{self.action} by {self.actor}"
