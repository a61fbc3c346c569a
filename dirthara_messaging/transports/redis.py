"""Redis Streams, out and in."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.connection import parse_url

from ..conf import values
from ..exceptions import MessageRefused, TransportUnavailable
from .options import option, timeout_option, url_option
from .pipelined import Outcome, Outgoing, PipelinedTransport, Suspect
from .reader import Reader, ReceivedBatch, as_text
from .wire import Received

logger = logging.getLogger("dirthara_messaging.transports.redis")

FIELD = "event"
# Redis hangs up on a value over proto-max-bulk-len, which cannot be set lower than this.
_ALWAYS_FITS_BYTES = 1024 * 1024
# Every process reads under one name, so restarts leave no consumers behind in the group.
_CONSUMER = "outbox_consume"

Command = tuple[str | bytes | int, ...]


class _Server:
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


def _outage(error: Exception) -> TransportUnavailable:
    return TransportUnavailable(f"Redis: {type(error).__name__}: {error}")


def _as_dict(reply: list[Any]) -> dict[bytes, Any]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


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
        self._server = _Server(url, secret_url)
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
            raise _outage(error) from None
        return [_outage(each) if isinstance(each, Exception) else None for each in ids]

    def _is_up(self, timeout: float) -> bool:
        try:
            return bool(self._server.run([("PING",)], timeout))
        except (redis.RedisError, OSError):
            return False

    def close(self) -> None:
        self._server.close()


class RedisReader(Reader):
    """Each batch starts at the group's oldest unacknowledged entry, whichever consumer was given it.

    So a dead consumer's entries are taken over at once and in order. Taking a live one's only makes repeats.
    """

    reads_ahead = True

    def __init__(
        self,
        *,
        stream: str,
        group: str,
        url: str | None = None,
        secret_url: str | None = None,
        field: str = FIELD,
        timeout: float = 10,
    ) -> None:
        self.stream = option("stream", stream, values.text)
        self.group = option("group", group, values.text)
        self._field = option("field", field, values.text).encode()
        self._timeout = timeout_option(timeout)
        self._server = _Server(url, secret_url)
        self._has_backlog = True
        self._unacknowledged: deque[list[bytes]] = deque()
        # The last id that the group was given.
        self._last_id = b"$"

    def receive(self, limit: int, wait: float) -> Sequence[Received]:
        batch = ReceivedBatch(limit)
        try:
            if not self._fill(batch) and wait:
                # Apart from the read, because a transaction cannot wait.
                milliseconds = math.ceil(min(wait, 1) * 1000)
                if self._run(("XREAD", "COUNT", 1, "BLOCK", milliseconds, "STREAMS", self.stream, self._last_id))[0]:
                    self._fill(batch)
        except (redis.RedisError, OSError) as error:
            raise _outage(error) from None
        return batch.messages

    def _fill(self, batch: ReceivedBatch) -> bool:
        while count := batch.room():
            try:
                entries = self._entries(count)
            except redis.ResponseError as error:
                if not str(error).startswith("NOGROUP"):
                    raise
                if self._unacknowledged:
                    # The old stream's ids must not be acknowledged in the new one.
                    break
                self._create_group()
                entries = self._entries(count)
            if entries and not batch.messages:
                self._unacknowledged.append([])
            for entry_id, fields in entries:
                self._unacknowledged[-1].append(entry_id)
                batch.add(self._message(entry_id, fields))
            if len(entries) < count:
                break
        return bool(batch.messages)

    def acknowledge(self) -> None:
        try:
            self._run(("XACK", self.stream, self.group, *self._unacknowledged.popleft()))
        except (redis.RedisError, OSError) as error:
            raise _outage(error) from None

    def _run(self, *commands: Command) -> list[Any]:
        # No read blocks for more than a second.
        return self._server.run(commands, self._timeout + 1)

    def _read(self, limit: int, start: bytes) -> Command:
        return ("XREADGROUP", "GROUP", self.group, _CONSUMER, "COUNT", limit, "STREAMS", self.stream, start)

    def _entries(self, limit: int) -> list[Any]:
        after = self._unacknowledged[-1][-1] if self._unacknowledged else b"0-0"
        if self._has_backlog and (entries := self._backlog(limit, after)):
            return entries
        groups = ("XINFO", "GROUPS", self.stream)
        oldest_pending = ("XPENDING", self.stream, self.group, b"(" + after, "+", 1)
        commands = (groups, self._read(limit, b">"), groups, ("XLEN", self.stream), oldest_pending)
        groups_before, new, groups_after, length, pending = self._run(("MULTI",), *commands, ("EXEC",))[-1]
        for reply in (new, groups_before, pending):
            if isinstance(reply, Exception):
                raise reply
        entries = new[0][1] if new else []
        group = self._our_group(groups_after)
        self._last_id = group[b"last-delivered-id"]
        self._report_missed(self._our_group(groups_before), group, len(entries), length)
        self._has_backlog = bool(pending) and not (entries and entries[0][0] == pending[0][0])
        return self._backlog(limit, after) if self._has_backlog else entries

    def _our_group(self, groups: list[Any]) -> dict[bytes, Any]:
        return next(group for group in map(_as_dict, groups) if group[b"name"] == self.group.encode())

    def _report_missed(self, before: dict[bytes, Any], after: dict[bytes, Any], count: int, length: int) -> None:
        """Compare how many entries the stream has lost with how many the group had read, around a read of `count`."""
        had_read = before.get(b"entries-read") or (0 if before[b"last-delivered-id"] == b"0-0" else None)
        has_read, lag = after.get(b"entries-read"), after.get(b"lag")
        # Redis 6 has no such counters, and XDEL can leave them unknown.
        if had_read is None or has_read is None or lag is None:
            return
        removed = has_read + lag - length
        if removed > had_read:
            logger.error(
                'The group "%s" missed %d entries of the stream "%s", which were trimmed before it read them.'
                " Have the sender replay them, and keep more entries.",
                self.group,
                removed - had_read,
                self.stream,
            )
            if has_read < removed + count:
                # Redis 7.0 does not count them as read, so each later trim would report them again.
                self._run(("XGROUP", "SETID", self.stream, self.group, self._last_id, "ENTRIESREAD", removed + count))

    def _backlog(self, limit: int, after: bytes) -> list[Any]:
        # One more than the limit, as the claim begins with `after` itself.
        cursor, claimed = after, 0
        while claimed <= limit:
            claim = ("XAUTOCLAIM", self.stream, self.group, _CONSUMER, 0, cursor, "COUNT", limit, "JUSTID")
            cursor, ids, *deleted = self._run(claim)[0]
            claimed += len(ids)
            self._report_lost(deleted[0] if deleted else [])
            if cursor == b"0-0":
                break
        entries: list[Any] = self._run(self._read(limit, after))[0][0][1]
        # Before 7.0 Redis leaves deleted entries pending, and any version may trim between the two commands.
        if lost := [entry_id for entry_id, fields in entries if fields is None]:
            self._report_lost(lost)
            self._run(("XACK", self.stream, self.group, *lost))
        return [entry for entry in entries if entry[1] is not None]

    def _report_lost(self, ids: Sequence[bytes]) -> None:
        if ids:
            logger.error(
                '%d entries were trimmed or deleted from the stream "%s" before the group "%s" acknowledged them: %s',
                len(ids),
                self.stream,
                self.group,
                b" ".join(ids).decode(),
            )

    def _create_group(self) -> None:
        # What was trimmed before the group began is not its loss.
        stream = {}
        with suppress(redis.ResponseError):  # It may not exist yet.
            stream = _as_dict(self._run(("XINFO", "STREAM", self.stream))[0])
        added = stream.get(b"entries-added")
        start = ("ENTRIESREAD", added - stream[b"length"]) if added else ()
        try:
            self._run(("XGROUP", "CREATE", self.stream, self.group, "0", "MKSTREAM", *start))
        except redis.ResponseError as error:
            if not str(error).startswith("BUSYGROUP"):
                raise
        else:
            logger.info('Made the group "%s" at the beginning of the stream "%s".', self.group, self.stream)

    def _message(self, entry_id: bytes, fields: list[bytes]) -> Received:
        if len(fields) == 2 and fields[0] == self._field:
            return Received(fields[1], position=entry_id.decode())
        named = _as_dict(fields)
        body = named.pop(self._field, b"")
        return Received(body, {as_text(name): as_text(value) for name, value in named.items()}, None, entry_id.decode())

    def close(self) -> None:
        self._server.close()
