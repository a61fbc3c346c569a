"""Add messages to a Redis stream."""

import time
from collections.abc import Sequence

import redis

from ...conf import values
from ...exceptions import MessageRefused
from ..options import option, timeout_option
from ..pipelined import Outcome, Outgoing, PipelinedTransport, Suspect
from .connection import FIELD, Command, Server, outage

# Redis hangs up on a value over proto-max-bulk-len, which cannot be set lower than this.
_ALWAYS_FITS_BYTES = 1024 * 1024


class RedisTransport(PipelinedTransport):
    # A batch is one MULTI, which Redis takes whole or not at all, so even one key's rows go together.
    stops_at_first_failure = True

    def __init__(
        self,
        *,
        stream: str,
        url: str | None = None,
        secret_url: str | None = None,
        max_length: int | None = None,
        timeout: float = 10,
    ) -> None:
        self.timeout = timeout_option(timeout)
        self._server = Server(url, secret_url)
        limit = option("max_length", max_length, values.optional(values.whole(1, 2**53)))
        trim = (b"MAXLEN", b"~", limit) if limit else ()
        self._add: Command = (b"XADD", option("stream", stream, values.text).encode(), *trim, b"*", FIELD.encode())

    def transmit(self, messages: Sequence[Outgoing], deadline: float) -> Sequence[Outcome]:
        commands = [("MULTI",), *((*self._add, body) for _, body in messages), ("EXEC",)]
        # Connecting, writing and reading may each take this long.
        timeout = min(self.timeout, self.send_timeout / 5)
        try:
            ids = self._server.run(commands, timeout)[-1]
        except (redis.RedisError, OSError) as error:
            largest = max(len(body) for _, body in messages)
            hung_up = isinstance(error, redis.ConnectionError) or "Protocol error" in str(error)
            if hung_up and largest > _ALWAYS_FITS_BYTES and time.monotonic() < deadline and self._is_up(timeout):
                refusal = MessageRefused(f"Redis hung up on {largest} bytes. Check its proto-max-bulk-len.")
                return [Suspect(refusal)] * len(messages)
            raise outage(error) from None
        return [outage(each) if isinstance(each, Exception) else None for each in ids]

    def _is_up(self, timeout: float) -> bool:
        try:
            return bool(self._server.run([("PING",)], timeout))
        except (redis.RedisError, OSError):
            return False

    def close(self) -> None:
        self._server.close()
