"""One RabbitMQ connection and channel. pika's event loop runs only while the calling thread waits for it."""

import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pika
from pika.adapters.select_connection import IOLoop

from ...conf import values
from ...exceptions import TransportUnavailable
from ..options import url_option

ACCESS_REFUSED, NOT_FOUND, RESOURCE_LOCKED, PRECONDITION_FAILED = 403, 404, 405, 406
MAX_NAME_BYTES = 255
_GOODBYE_SECONDS = 0.25
# RabbitMQ 4 deletes a quorum queue's message once 20 consumers have ended without acknowledging it.
# The value for "no limit" is -1 only since that version, so this is a limit that nothing reaches.
_NO_DELIVERY_LIMIT = {"x-delivery-limit": 2**31 - 1}


class ChannelClosed(TransportUnavailable):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"RabbitMQ: {code} {text}")
        self.code = code


def connection_parameters(url: object, secret_url: object) -> Any:
    address = url_option(url, secret_url, ("amqp", "amqps"))
    try:
        return pika.URLParameters(address)
    except Exception:
        raise ValueError("the URL's query has an option that pika does not take") from None


def _undecoded_properties(error: Exception) -> bytes:
    """pika drops the properties that it could not decode. They are left only as the argument of the failed call."""
    calls = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((bytes(call["encoded"]) for call in calls if "encoded" in call), b"")


class Session:
    """Every wait ends by `deadline`, on the monotonic clock, or raises TransportUnavailable."""

    def __init__(self, parameters: Any, deadline: float) -> None:
        self.deadline = deadline
        self.channel: Any = None
        # The broker stops reading from publishers while it is short of memory or disk.
        self.blocked = False
        self._failure: TransportUnavailable | None = None
        self._used_at = time.monotonic()
        self._address = f"{parameters.host}:{parameters.port}"
        self._loop = IOLoop()
        self._loop.activate_poller()
        self._connection: Any = pika.SelectConnection(parameters, None, self._on_lost, self._on_lost, self._loop)
        self._connection.add_on_connection_blocked_callback(lambda *_: setattr(self, "blocked", True))
        self._connection.add_on_connection_unblocked_callback(lambda *_: setattr(self, "blocked", False))

    def open_channel(self) -> None:
        self._failure = None
        self.wait(lambda: self._connection.is_open)
        self.channel = self._connection.channel()
        self.channel.add_on_close_callback(self._on_lost)
        self.wait(lambda: self.channel.is_open)

    def call(self, method: str, *args: object, **kwargs: object) -> Any:
        """Call a method of the channel, and return the broker's reply."""
        frames: list[Any] = []
        self.wait(lambda: self.channel.is_open)
        getattr(self.channel, method)(*args, callback=frames.append, **kwargs)
        self.wait(lambda: frames)
        return frames[0].method

    def call_unless(self, code: int, method: str, *args: object, **kwargs: object) -> bool:
        """Say whether the call went through. If the broker refuses it with `code`, go on with a new channel."""
        try:
            self.call(method, *args, **kwargs)
        except ChannelClosed as error:
            if error.code != code:
                raise
            self.open_channel()
            return False
        return True

    def declare(self, exchange: str, queue: str, routing_keys: Iterable[str], *, for_reading: bool = False) -> None:
        """Make what is missing. What exists is used as it is, whatever its type and arguments.

        A new queue has the virtual host's default type. One `for_reading` gets no delivery limit,
        an argument which only a quorum queue takes.
        """
        if exchange and not self.call_unless(NOT_FOUND, "exchange_declare", exchange, passive=True):
            self.call("exchange_declare", exchange, "topic", durable=True)
        arguments = _NO_DELIVERY_LIMIT if for_reading else {}
        if not (
            self.call_unless(NOT_FOUND, "queue_declare", queue, passive=True)
            or self.call_unless(PRECONDITION_FAILED, "queue_declare", queue, durable=True, arguments=arguments)
        ):
            self.call("queue_declare", queue, durable=True)
        for routing_key in routing_keys if exchange else ():
            self.call("queue_bind", queue, exchange, routing_key)

    def consume(self, queue: str, on_message: Callable[[Any, Any, bytes], None], **options: object) -> None:
        """`on_message` gets a delivery's method, properties and body. Properties that pika cannot decode are bytes."""

        def deliver(method_frame: Any, header_frame: Any, body: bytes) -> None:
            error = header_frame.decode_error
            properties = _undecoded_properties(error) if error else header_frame.properties
            if self.channel.is_open:
                on_message(method_frame.method, properties, body)

        # pika would reject such a message, which deletes it, and has no public way to hand it over.
        self.channel._on_deliver = deliver
        self.call("basic_consume", queue, deliver, **options)

    def wait(self, done: Callable[[], object]) -> None:
        if not self.run_until(done, self.deadline):
            reason = (
                "is blocking publishers: it is short of memory or disk" if self.blocked else "did not answer in time"
            )
            raise TransportUnavailable(f"RabbitMQ at {self._address} {reason}.")

    def run_until(self, done: Callable[[], object], deadline: float) -> bool:
        """Say whether `done` came true in time. Raises once the channel or the connection is lost."""
        while not done():
            if self._failure:
                raise self._failure
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self.turn(left)
        return True

    def turn(self, seconds: float = 0) -> None:
        """Read and write what the socket allows, waiting up to `seconds` for it to allow anything."""
        alarm = self._loop.call_later(seconds, lambda: None)
        try:
            self._loop.poll()
            self._loop.process_timeouts()
        except Exception as error:
            self._on_lost(None, error)
        finally:
            self._loop.remove_timeout(alarm)
        self._used_at = time.monotonic()

    def is_usable(self) -> bool:
        """No heartbeats go out between sends, so after a pause the broker or a firewall may have dropped us."""
        if time.monotonic() - self._used_at > min(self._connection.params.heartbeat or 60, 60):
            return False
        self.turn()
        return self._failure is None

    def _on_lost(self, _: object, error: BaseException) -> None:
        if isinstance(error, pika.exceptions.ChannelClosedByBroker):
            self._failure = ChannelClosed(error.reply_code, error.reply_text)
        else:
            self._failure = TransportUnavailable(f"RabbitMQ at {self._address}: {error!r}")

    def close(self) -> None:
        connection, deadline = self._connection, time.monotonic() + _GOODBYE_SECONDS
        with suppress(pika.exceptions.AMQPError):
            connection.close()
        while not connection.is_closed and time.monotonic() < deadline:
            self.turn(0.05)
        if not connection.is_closed:
            # pika has no public way to hang up on a broker that does not answer the goodbye.
            with suppress(Exception):
                connection._terminate_stream(pika.exceptions.AMQPConnectionError("no answer"))
            self.turn()
            self.turn()
        self._loop.close()


def amqp_name(value: object) -> str:
    name = "" if value == "" else values.text(value)
    if len(name.encode()) > MAX_NAME_BYTES:
        raise values.Expected(f"at most {MAX_NAME_BYTES} bytes long")
    return name
