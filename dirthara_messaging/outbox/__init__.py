"""What application code calls to write or cancel a message in its transaction."""

from .cancelling import cancel
from .publisher import OutboxPublisher, publish, publish_many

__all__ = ["OutboxPublisher", "cancel", "publish", "publish_many"]
