"""RabbitMQ, out and in."""

from .reader import RabbitMQReader
from .transport import RabbitMQTransport

__all__ = ["RabbitMQReader", "RabbitMQTransport"]
