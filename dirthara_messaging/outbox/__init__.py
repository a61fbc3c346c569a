"""The outbox. Follow a message through publisher, store/, dispatcher/, batch, and remote or local."""

from .publisher import OutboxPublisher, publish, publish_many

__all__ = ["OutboxPublisher", "publish", "publish_many"]
