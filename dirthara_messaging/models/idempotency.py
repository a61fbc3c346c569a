from django.db import models

from .. import schema
from .fields import ExactCharField, ExactTextField, UTCDateTimeField


class IdempotencyRecord(models.Model):
    """A command that ran, and its result."""

    # Hex digests: of the command's type and key, and of its other fields.
    digest = ExactCharField(primary_key=True, max_length=64)
    fingerprint = ExactCharField(max_length=64)
    result = ExactTextField(null=True, blank=True)
    expires_at = UTCDateTimeField()

    class Meta:
        db_table = schema.IDEMPOTENCY_TABLE
        default_permissions = ()
        indexes = [models.Index(fields=["expires_at"], name="dirthara_idempotency_expiry")]

    def __str__(self) -> str:
        return str(self.digest)
