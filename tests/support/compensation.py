"""A compensated row and its on_failed copy, as the settling leaves them."""

from dirthara_messaging.envelope import on_failed_id
from dirthara_messaging.schema import ON_FAILED_SUFFIX
from dirthara_messaging.testing.factories import OutboxMessageFactory


def compensated(copy=None, **fields):
    """`copy` has the fields that only the copy gets."""
    original = OutboxMessageFactory(failed=True, compensations=1, **fields)
    own = {
        "message_id": on_failed_id(original.pk, str(original.message_id), 1),
        "name": original.name + ON_FAILED_SUFFIX,
        "headers": {"causation_id": str(original.message_id)},
        "in_order": False,
    }
    return original, OutboxMessageFactory(**fields | own | (copy or {}))
