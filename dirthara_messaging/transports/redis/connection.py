"""The connection to Redis that the transport and the reader each have."""

from collections.abc import Sequence
from typing import Any

import redis
from redis.connection import parse_url

from ...exceptions import TransportUnavailable
from ..options import url_option

# The field of a stream entry that holds the message.
FIELD = "event"

Command = tuple[str | bytes | int, ...]


class Server:
    """One bare connection. redis-py's client would send a batch again by itself, and reshapes replies by version."""

    def __init__(self, url: object, secret_url: object) -> None:
        address = url_option(url, secret_url, ("redis", "rediss", "unix"))
        try:
            options: dict[str, Any] = parse_url(address)  # type: ignore[no-untyped-call]
            options.update(protocol=2, decode_responses=False)
            if address.startswith("rediss:"):
                # Before 6.0, redis-py takes a certificate for any name.
                options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
            self._connection: Any = redis.ConnectionPool(**options).make_connection()
        except (TypeError, ValueError, redis.RedisError):
            raise ValueError("the URL's query has an option that redis-py does not take") from None

    def run(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        """The replies to one pipeline. Raises redis.RedisError for the first that is an error."""
        connection = self._connection
        connection.socket_timeout = connection.socket_connect_timeout = timeout
        try:
            self._drop_if_closed()
            connection.send_packed_command(connection.pack_commands(commands))
            return [connection.read_response() for _ in commands]
        except BaseException:
            self.close()
            raise

    def _drop_if_closed(self) -> None:
        """The server may have closed an idle connection, which is no outage."""
        self._connection.connect()
        try:
            stale = self._connection.can_read()
        except (redis.ConnectionError, OSError):
            stale = True
        if stale:
            self.close()

    def close(self) -> None:
        self._connection.disconnect()


def outage(error: Exception) -> TransportUnavailable:
    return TransportUnavailable(f"Redis: {type(error).__name__}: {error}")
