"""Find text as a person types it, however a row has stored it."""

import base64
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from ..exceptions import InvalidOption, UnreadableMessage
from ..inbox import kept
from ..schema import SOURCE_PREFIX
from ..store import Store
from ..store.inbound import stored_payload
from ..store.texts import Texts, read_texts
from .batches import Row

# JSON within JSON, as a kept inbound message has it, is escaped once more for each level.
_MOST_LEVELS = 4
# The escapes of JSON and of Python's repr, which errors have.
_ESCAPE = re.compile(r"""((?:\\u[0-9a-fA-F]{4}|\\U000[0-9a-f]{5})+)|((?:\\x[0-9a-f]{2})+)|\\([\\"'/bfnrt])""")
_CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
_BASE64 = re.compile(r'base64": ?"([A-Za-z0-9+/]+=*)"')


class Contains:
    """Whether a payload, header, key or error has any of the texts, in any letter case. No character is a wildcard."""

    def __init__(self, texts: Sequence[object]) -> None:
        # Spaces are kept: without them " Ann " would erase "Joanna" too.
        typed = [text for text in texts if isinstance(text, str)]
        if len(typed) < len(texts):
            raise InvalidOption('"contains" takes text, or a list of texts. Pass a number as str(number).')
        if not typed or not all(map(str.strip, typed)):
            raise InvalidOption('The filter "contains" is empty. Give it a value, or leave it out.')
        self.has_outer_spaces = any(text != text.strip() for text in typed)
        # The text may have been copied from stored JSON, with its escapes.
        self._wanted = {_folded(spelling) for text in typed for spelling in (text, _unescaped(text))}

    def is_in(self, text: str) -> bool:
        for _ in range(_MOST_LEVELS):
            if any(map(_folded(text).__contains__, self._wanted)):
                return True
            if text == (text := _unescaped(text)):
                break
        return False

    def is_in_json(self, stored: str) -> bool:
        return self.is_in(_unescaped(stored))

    def among(self, store: Store, rows: Sequence[Row]) -> list[Row]:
        """Those of up to about a thousand rows that match."""
        destinations = {row.id: row.destination for row in rows}
        found = {
            texts.id
            for texts in read_texts(store, destinations)
            if self.is_in("\0".join(filter(None, _readable(store, destinations[texts.id], texts))))
        }
        return [row for row in rows if row.id in found]


def _readable(store: Store, destination: str, texts: Texts) -> Iterable[str | None]:
    # JSON is never searched as it is stored, where "nick" would be found in "\nick".
    found = [_unescaped(texts.payload), _unescaped(texts.headers or ""), *texts[3:]]
    return [*found, *_received(store, destination, texts.payload)] if destination.startswith(SOURCE_PREFIX) else found


def _received(store: Store, destination: str, payload: str) -> Iterator[str]:
    """What a kept inbound message has in base64: a body that is no UTF-8, binary data, or a part of a large message."""
    payload_of = partial(stored_payload, store, destination=destination)
    with suppress(UnreadableMessage):
        # Every part of a message matches if the whole does.
        message = kept.restore(payload.encode(), destination.removeprefix(SOURCE_PREFIX), payload_of)
        yield from (body := _decoded(message.body), message.key or "", *message.headers.values())
        payload = body
    for encoded in _BASE64.findall(payload):
        with suppress(ValueError):
            yield _decoded(base64.b64decode(encoded))


def _decoded(data: bytes) -> str:
    """As UTF-8. A byte that is none is read as Latin-1."""
    return re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), data.decode(errors="surrogateescape"))


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(_character, text) if "\\" in text else text


def _character(escape: re.Match[str]) -> str:
    code_points, octets, single = escape.groups()
    if code_points:
        # JSON writes an emoji as two halves, which UTF-16 joins.
        halves = code_points.encode().decode("unicode_escape")
        return halves.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return _decoded(bytes.fromhex(octets.replace("\\x", ""))) if octets else _CONTROLS.get(single, single)


def _folded(text: str) -> str:
    """Without the differences of letter case, of how an accent is encoded, and of a space after a field's name."""
    if not text.isascii():
        # Turkish has a dotted and a dotless i in both cases.
        text = unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i").replace("\u0131", "i")
    return text.lower().replace('": ', '":')
