"""Read a RabbitMQ queue."""

import base64
import logging
import time
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import pika

from ...conf import values
from ...exceptions import ConfigurationError, TransportUnavailable
from ..options import option, timeout_option
from ..reader import Reader, ReceivedBatch, as_text
from ..wire import Received
from .connection import (
    ACCESS_REFUSED,
    PRECONDITION_FAILED,
    RESOURCE_LOCKED,
    ChannelClosed,
    Session,
    amqp_name,
    connection_parameters,
)

logger = logging.getLogger("dirthara_messaging.transports.rabbitmq")

# This is the default priority. A stream, which would give a new consumer only new messages, refuses the argument.
_NOT_A_STREAM = {"x-priority": 0}
_CLASSIC = {"x-queue-type": "classic"}


class RabbitMQReader(Reader):
    reads_ahead = True

    def __init__(
        self,
        *,
        queue: str,
        url: str | None = None,
        secret_url: str | None = None,
        exchange: str = "",
        routing_keys: Sequence[str] = ("#",),
        exclusive: bool = True,
        timeout: float = 10,
    ) -> None:
        self.queue = option("queue", option("queue", queue, values.text), amqp_name)
        self.exchange = option("exchange", exchange, amqp_name)
        self.routing_keys = option("routing_keys", routing_keys, values.several(amqp_name))
        self._exclusive = option("exclusive", exclusive, values.boolean)
        self._timeout = timeout_option(timeout)
        self._parameters = connection_parameters(url, secret_url)
        if tuple(map(int, pika.__version__.split(".")[:2])) < (1, 5):
            raise ValueError("it needs pika 1.5 or later, as older ones stop at some headers. Upgrade pika")
        # By default pika hangs up on a message over 64 MB, which would then stay first in its queue for ever.
        self._parameters.max_inbound_message_body_size = self._parameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT
        self._session: Session | None = None
        self._arrived: deque[tuple[int, Received]] = deque()
        self._cancelled = False
        self._last_tags: deque[int] = deque()

    def receive(self, limit: int, wait: float) -> Sequence[Received]:
        session, arrived = self._session or self._connect(limit), self._arrived
        session.run_until(lambda: arrived or self._cancelled, time.monotonic() + wait)
        if self._cancelled:
            raise TransportUnavailable(f'RabbitMQ cancelled the consumer: the queue "{self.queue}" is gone or moved.')
        batch = ReceivedBatch(limit)
        # What is not read from the socket stays with the broker, however many messages it may send ahead.
        while batch.room():
            if not arrived:
                session.turn()
            if not arrived:
                break
            tag, message = arrived.popleft()
            batch.add(message)
        if batch.messages:
            self._last_tags.append(tag)
        return batch.messages

    def acknowledge(self) -> None:
        session = self._renewed()
        session.wait(lambda: session.channel.is_open)
        session.channel.basic_ack(self._last_tags.popleft(), multiple=True)
        session.turn()

    def is_drained(self) -> bool:
        # Twice, because the first answer can overtake messages that have just left the queue for us.
        return self._looks_empty() and self._looks_empty()

    def _looks_empty(self) -> bool:
        session, answers = self._renewed(), list[Any]()
        session.wait(lambda: session.channel.is_open)
        session.channel.queue_declare(self.queue, passive=True, callback=answers.append)
        # The answer comes after all that was sent ahead, which may be more than fits in memory.
        session.wait(lambda: answers or self._arrived)
        return not self._arrived and not answers[0].method.message_count

    def _renewed(self) -> Session:
        assert self._session is not None
        self._session.deadline = time.monotonic() + self._timeout
        return self._session

    def _connect(self, limit: int) -> Session:
        self._session = session = Session(self._parameters, time.monotonic() + self._timeout)
        session.open_channel()
        session.declare(self.exchange, self.queue, self.routing_keys, for_reading=True)
        standing_by = f'Another consumer has the queue "{self.queue}", and this one stands by.'
        if self._exclusive and self._is_taken(session):
            raise TransportUnavailable(standing_by)
        # The next batch travels while this one is read.
        session.call("basic_qos", prefetch_count=min(2 * limit, 65_535))
        session.channel.add_on_cancel_callback(lambda _: setattr(self, "_cancelled", True))
        try:
            session.consume(self.queue, self._on_message, exclusive=self._exclusive, arguments=_NOT_A_STREAM)
        except ChannelClosed as error:
            if error.code == PRECONDITION_FAILED and "rabbit_stream_queue" in str(error):
                raise ConfigurationError(
                    f'The queue "{self.queue}" is a stream, which does not remember what was read.'
                    ' Set the option "queue" to a classic or quorum queue.'
                ) from None
            if error.code == ACCESS_REFUSED and "exclusive" in str(error):
                raise TransportUnavailable(
                    f'{standing_by} If the queue has x-single-active-consumer, set the option "exclusive" to False.'
                ) from None
            raise
        return session

    def _is_taken(self, session: Session) -> bool:
        """A quorum queue ignores `exclusive`, so this looks for other consumers.

        Readers that start together would see none. Only one of them can declare the lock, which is an empty
        queue that ends with its connection.
        """
        lock = f"{self.queue[:55]}.lock-{zlib.crc32(self.queue.encode()):08x}"
        try:
            # A user who may declare no queues goes on without the lock.
            session.call_unless(ACCESS_REFUSED, "queue_declare", lock, exclusive=True, arguments=_CLASSIC)
        except ChannelClosed as error:
            if error.code == RESOURCE_LOCKED:
                return True
            raise
        return bool(session.call("queue_declare", self.queue, passive=True).consumer_count)

    def _on_message(self, method: Any, properties: Any, body: bytes) -> None:
        if isinstance(properties, bytes):
            logger.error('A message in the queue "%s" is read without its headers, which nest too deeply.', self.queue)
            properties = pika.BasicProperties(headers={"amqp-properties": base64.b64encode(properties)})
        headers = {
            as_text(name): as_text(value) for name, value in (properties.headers or {}).items() if value is not None
        }
        if properties.content_type:
            headers["content-type"] = as_text(properties.content_type)
        headers["routing-key"] = as_text(method.routing_key)
        self._arrived.append((method.delivery_tag, Received(body, headers, None, as_text(properties.message_id or ""))))

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
