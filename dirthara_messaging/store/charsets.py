"""Keep text whole where the database's encoding, or the connection's, lacks some characters."""

import json
import re

from .. import compat
from ..exceptions import InvalidOption
from .dialects import Charset
from .store import Store

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def narrow_charset(store: Store) -> Charset | None:
    """None where all of Unicode can be stored."""
    connection = store.connection
    if compat.driver_of(connection) is None:
        compat.connect(connection)
    with compat.driver_errors(connection):
        return store.dialect.narrow_charset(compat.driver_of(connection))


def escaped_to_fit(store: Store, text: str, max_length: int | None = None) -> str:
    """The text, with JSON's escapes if it needs them. So JSON keeps its value, and other text stays readable."""
    charset = None if text.isascii() else narrow_charset(store)
    if charset is None or (charset.is_exact and _fits(charset, text, max_length)):
        return text
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text)[:max_length]


def require_fit(store: Store, text: str, label: str, max_length: int) -> None:
    """For text that is compared, which an escape would turn into other text."""
    charset = None if text.isascii() else narrow_charset(store)
    if charset and not _fits(charset, text, max_length):
        raise InvalidOption(
            f'{label} cannot be stored in the database "{store.connection.alias}", whose character set is'
            f" {charset.name}. Keep it to ASCII, or {charset.remedy}."
        )


def _fits(charset: Charset, text: str, max_length: int | None) -> bool:
    if charset.counts_bytes and max_length and len(text.encode()) > max_length:
        return False
    try:
        return ord(max(text)) <= charset.highest and text.encode(charset.codec).decode(charset.codec) == text
    except UnicodeError:
        return False
    except LookupError:
        # Python has no such codec, so the server will judge.
        return True
