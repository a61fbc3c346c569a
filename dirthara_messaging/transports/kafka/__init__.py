"""Kafka, out and in."""

from .reader import KafkaReader
from .transport import KafkaTransport

__all__ = ["KafkaReader", "KafkaTransport"]
