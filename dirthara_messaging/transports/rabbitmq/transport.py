"""Publish messages to RabbitMQ, and wait for its confirms."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import pika

from ...envelope import Envelope
from ...exceptions import MessageRefused, PermanentFailure, TransportUnavailable
from ..options import option, timeout_option
from ..pipelined import Outcome, Outgoing, PipelinedTransport, Suspect
from ..wire import CONTENT_TYPE, trace_headers
from .connection import MAX_NAME_BYTES, PRECONDITION_FAILED, ChannelClosed, Session, amqp_name, connection_parameters

_PERSISTENT = 2
# pika only buffers what is published. Writing this often lets the broker work while we encode the rest.
_WRITE_EVERY = 50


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
        self.exchange = option("exchange", exchange, amqp_name)
        self.queue = option("queue", queue, amqp_name)
        self.routing_key = None if routing_key is None else option("routing_key", routing_key, amqp_name)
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
        if len(routing_key.encode()) > MAX_NAME_BYTES:
            raise PermanentFailure(f'The routing key is over {MAX_NAME_BYTES} bytes. Set a shorter "routing_key".')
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
