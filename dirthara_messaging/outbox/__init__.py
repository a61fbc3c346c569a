"""What application code calls to write a message in its transaction."""

from .publisher import OutboxPublisher, publish, publish_many

__all__ = ["OutboxPublisher", "publish", "publish_many"]
