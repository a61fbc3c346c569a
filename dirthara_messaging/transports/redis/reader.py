"""Read a Redis stream as a consumer group."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis

from ...conf import values
from ..options import option, timeout_option
from ..reader import Reader, ReceivedBatch, as_text
from ..wire import Received
from .connection import FIELD, Command, Server, outage

logger = logging.getLogger("dirthara_messaging.transports.redis")

# Every process reads under one name, so restarts leave no consumers behind in the group.
_CONSUMER = "outbox_consume"


def _as_dict(reply: list[Any]) -> dict[bytes, Any]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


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
        self._server = Server(url, secret_url)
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
            raise outage(error) from None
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
            raise outage(error) from None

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
