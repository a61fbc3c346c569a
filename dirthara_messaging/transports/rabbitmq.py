"""RabbitMQ, out and in."""

import base64
import logging
import time
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import pika

from ..conf import values
from ..envelope import Envelope
from ..exceptions import ConfigurationError, MessageRefused, PermanentFailure, TransportUnavailable
from .amqp import ACCESS_REFUSED, PRECONDITION_FAILED, RESOURCE_LOCKED, ChannelClosed, Session, connection_parameters
from .options import option, timeout_option
from .pipelined import Outcome, Outgoing, PipelinedTransport, Suspect
from .reader import Reader, ReceivedBatch, as_text
from .wire import CONTENT_TYPE, Received, trace_headers

logger = logging.getLogger("dirthara_messaging.transports.rabbitmq")

_MAX_NAME_BYTES = 255
_PERSISTENT = 2
# pika only buffers what is published. Writing this often lets the broker work while we encode the rest.
_WRITE_EVERY = 50
# This is the default priority. A stream, which would give a new consumer only new messages, refuses the argument.
_NOT_A_STREAM = {"x-priority": 0}
_CLASSIC = {"x-queue-type": "classic"}


def _name(value: object) -> str:
    name = "" if value == "" else values.text(value)
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise values.Expected(f"at most {_MAX_NAME_BYTES} bytes long")
    return name


class RabbitMQTransport(PipelinedTransport):
    def __init__(
        self,
        *,
        url: str | None = None,
        secret_url: str | None = None,
        exchange: str = "",
        routing_key: str | None = None,
        queue: str = "",
        timeout: float = 10,
    ) -> None:
        self.timeout = timeout_option(timeout)
        self.exchange = option("exchange", exchange, _name)
        self.queue = option("queue", queue, _name)
        self.routing_key = None if routing_key is None else option("routing_key", routing_key, _name)
        if self.queue and not self.exchange:
            # The default exchange routes by the queue's name.
            self.routing_key = self.queue
        self._parameters = connection_parameters(url, secret_url)
        self._session: Session | None = None
        self._published = 0
        # Delivery tag -> message id, and message id -> outcome, for the batch that is under way.
        self._unconfirmed: dict[int, str] = {}
        self._refused: dict[str, Exception] = {}

    def routing_key_for(self, envelope: Envelope) -> str:
        return envelope.name if self.routing_key is None else self.routing_key

    def transmit(self, messages: Sequence[Outgoing], deadline: float) -> Sequence[Outcome]:
        self._unconfirmed, self._refused = {}, {}
        session = self._connect(deadline)
        unsent = deque(messages)
        try:
            while unsent:
                if len(unsent) % _WRITE_EVERY == 0:
                    session.turn()
                    session.wait(lambda: session.channel.is_open)
                envelope, body = unsent.popleft()
                try:
                    self._publish(session.channel, envelope, body)
                except Exception as error:
                    self._refused[envelope.id] = error
            session.wait(lambda: not self._unconfirmed)
        except TransportUnavailable as error:
            # A message that is too large closes the channel, and the broker does not say which it was.
            spoiled = isinstance(error, ChannelClosed) and error.code == PRECONDITION_FAILED
            outcome = Suspect(PermanentFailure(str(error))) if spoiled else error
            open_ids = [*self._unconfirmed.values(), *(envelope.id for envelope, _ in unsent)]
            self._refused = dict.fromkeys(open_ids, outcome) | self._refused
            # A blocked connection is kept: it is told when the block ends, and each new one would add a repeat.
            if not session.blocked:
                self.close()
        return [self._refused.get(envelope.id) for envelope, _ in messages]

    def _publish(self, channel: Any, envelope: Envelope, body: bytes) -> None:
        routing_key = self.routing_key_for(envelope)
        if len(routing_key.encode()) > _MAX_NAME_BYTES:
            raise PermanentFailure(f'The routing key is over {_MAX_NAME_BYTES} bytes. Set a shorter "routing_key".')
        properties = pika.BasicProperties(
            CONTENT_TYPE, headers=trace_headers(envelope) or None, delivery_mode=_PERSISTENT, message_id=envelope.id
        )
        channel.basic_publish(self.exchange, routing_key, body, properties, mandatory=True)
        self._published += 1
        self._unconfirmed[self._published] = envelope.id

    def _connect(self, deadline: float) -> Session:
        if self._session and self._session.is_usable():
            if self._session.blocked:
                raise TransportUnavailable("RabbitMQ is blocking publishers: it is short of memory or disk.")
            self._session.deadline = deadline
            return self._session
        self.close()
        self._session = session = Session(self._parameters, deadline)
        try:
            session.open_channel()
            if self.queue:
                session.declare(self.exchange, self.queue, ["#" if self.routing_key is None else self.routing_key])
            session.call("confirm_delivery", self._on_confirm)
        except TransportUnavailable:
            self.close()
            raise
        session.channel.add_on_return_callback(self._on_return)
        self._published = 0
        return session

    def _on_return(self, channel: object, method: Any, properties: Any, body: bytes) -> None:
        """It comes before the message's confirm, which is positive all the same."""
        self._refused[properties.message_id] = MessageRefused(
            f'No queue is bound to the exchange "{method.exchange}" for the routing key "{method.routing_key}".'
            ' Bind one, or set the option "queue".'
        )

    def _on_confirm(self, frame: Any) -> None:
        method = frame.method
        last = method.delivery_tag
        tags = range(next(iter(self._unconfirmed), last), last + 1) if method.multiple else (last,)
        for tag in tags:
            message_id = self._unconfirmed.pop(tag, None)
            if message_id and isinstance(method, pika.spec.Basic.Nack):
                self._refused[message_id] = TransportUnavailable("RabbitMQ sent a nack: a queue is full or is down.")

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()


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
        self.queue = option("queue", option("queue", queue, values.text), _name)
        self.exchange = option("exchange", exchange, _name)
        self.routing_keys = option("routing_keys", routing_keys, values.several(_name))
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
