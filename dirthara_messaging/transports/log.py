"""For development: log each message's id and name, and count it as delivered."""

import logging

from ..envelope import Envelope
from .base import Transport

logger = logging.getLogger("dirthara_messaging.transports.log")


class LogTransport(Transport):
    def send(self, envelope: Envelope) -> None:
        logger.info(
            "%s %s to %s",
            envelope.name,
            envelope.id,
            envelope.destination,
            extra={
                "message_id": envelope.id,
                "message_name": envelope.name,
                "destination": envelope.destination,
            },
        )
