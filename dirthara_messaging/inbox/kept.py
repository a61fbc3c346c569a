"""Keep a received message whole in rows' payloads, so that it can be read again.

A broker may hold a message that is larger than one statement to the database can be. Storing it would fail for ever
and stop its source, and acknowledging it unstored would lose it. So such a message is split over several rows.
"""

import hashlib
from collections.abc import Callable

import msgspec

from ..envelope import derived_message_id
from ..exceptions import UnreadableMessage
from ..transports import Received

# The name of the rows of a message that the database refused.
REFUSED = "(refused)"

# The most that MAX_PAYLOAD_BYTES can be, and so the most that a database with default settings must take in one row.
ROW_BYTES = 7_000_000
# For a message that the database refused: a size that any server takes, over any link.
SMALL_PART_BYTES = 96_000


class _Record(msgspec.Struct, omit_defaults=True):
    body: str | None = None
    body_base64: bytes | None = None
    headers: dict[str, str] = {}
    key: str | None = None
    position: str = ""


class _Part(msgspec.Struct, omit_defaults=True):
    """A piece of a record, in ASCII. With the record's `digest` the rows of the other pieces can be found."""

    part: int
    of: int
    base64: bytes
    digest: str = ""


def encode(message: Received) -> bytes:
    record = _Record(None, None, message.headers, message.key, message.position)
    try:
        record.body = message.body.decode()
    except UnicodeDecodeError:
        record.body_base64 = message.body
    return msgspec.json.encode(record)


def payloads(message: Received, source: str, name: str) -> dict[str, str]:
    """By message id, the payloads of as many rows with that name as the message needs."""
    record = encode(message)
    digest = _digest(record)
    if name == REFUSED:
        # A message over twice ROW_BYTES passes no MAX_PAYLOAD_BYTES, so it is never joined again.
        parts = _split(record, SMALL_PART_BYTES, digest if len(record) <= 2 * ROW_BYTES else "")
    elif len(record) > ROW_BYTES:
        parts = _split(record, ROW_BYTES // 2)
    else:
        parts = [record.decode()]
    return {_row_id(name, source, digest, number): part for number, part in enumerate(parts)}


def decode(payload: bytes) -> Received:
    try:
        record = msgspec.json.decode(payload, type=_Record)
    except (msgspec.DecodeError, ValueError):
        record = _Record()
    body = record.body_base64 if record.body is None else record.body.encode()
    if body is None:
        raise UnreadableMessage("The row holds no whole message, so it cannot be read again. Discard it.")
    return Received(body, record.headers, record.key, record.position)


def restore(payload: bytes, source: str, payload_of: Callable[[str], str]) -> Received:
    """The message that a row keeps, or of which it keeps a part. `payload_of` fetches another row by its message id."""
    if (part := _as_part(payload)) and part.digest:
        parts = (_as_part(payload_of(_row_id(REFUSED, source, part.digest, number))) for number in range(part.of))
        if _digest(record := b"".join(each.base64 for each in parts if each)) == part.digest:
            payload = record
    return decode(payload)


def _split(record: bytes, size: int, digest: str = "") -> list[str]:
    starts = range(0, len(record), size)
    parts = (_Part(number, len(starts), record[at : at + size], digest) for number, at in enumerate(starts, 1))
    return [msgspec.json.encode(part).decode() for part in parts]


def _as_part(payload: bytes | str) -> _Part | None:
    try:
        return msgspec.json.decode(payload, type=_Part)
    except (msgspec.DecodeError, ValueError):
        return None


def _row_id(name: str, source: str, digest: str, number: int) -> str:
    # Not the sender's id, so that a corrected message under that id is no repeat.
    return derived_message_id(name, source, digest, str(number))


def _digest(record: bytes) -> str:
    return hashlib.sha256(record).hexdigest()
