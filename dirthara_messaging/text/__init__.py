"""Make text from users and from errors safe to store, log and print."""

import json
import re
import traceback
from collections.abc import Iterable
from itertools import accumulate

import msgspec

from ..schema import MAX_ERROR_LENGTH, MAX_NESTING
from .redaction import redact

__all__ = ["describe", "full_traceback", "indented_json", "printable", "redact", "storable"]

# Indenting can multiply a payload's size, so a larger one is shown as it is stored.
MOST_CHARACTERS_INDENTED = 100_000

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
# Invisible characters that are part of ordinary writing. None of them can override the direction of other text.
_PART_OF_WRITING = re.compile(
    # Joiners and direction marks (Persian, Hindi, joined emoji) and the wide space. After ASCII they only hide.
    r"((?<=[^\x00-\x7f])[\u200c-\u200f\u3000]"
    # The tags that make a black flag the flag of a region, such as Wales.
    r"|(?<=\U0001f3f4)[\U000e0030-\U000e007a]{3,6}\U000e007f)"
    r"|[^ -~]"
)


def printable(text: str) -> str:
    """One line, in which control characters and other invisible ones are written as escapes."""
    if text.isprintable():
        return text
    return _PART_OF_WRITING.sub(lambda match: match[1] or repr(match[0])[1:-1], text)


def indented_json(payload: str) -> str:
    """Indent a payload, and write its escaped letters as letters. Numbers and the order of fields do not change.

    A payload is returned as it is stored if it is not JSON, or is too large or too deeply nested.
    """
    if len(payload) > MOST_CHARACTERS_INDENTED:
        return payload
    steps = (1 if char in "[{" else -1 for char in re.findall(r"[][{}]", _JSON_STRING.sub("", payload)))
    if max(accumulate(steps), default=0) > MAX_NESTING:
        return payload
    try:
        indented = msgspec.json.format(payload)
        return _JSON_STRING.sub(lambda string: json.dumps(json.loads(string[0]), ensure_ascii=False), indented)
    except (msgspec.DecodeError, json.JSONDecodeError):
        return payload


def full_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """A summary line, a blank line and the traceback: capped, without secrets, fit for any database."""
    # A SyntaxError's first lines, which are indented, show the place.
    summary = next(line for line in traceback.format_exception_only(error) if not line.startswith(" "))
    text = redact(summary, secrets).strip().partition("\n")[0][:500]
    if error.__traceback__ or error.__cause__:
        text += "\n\n" + redact(full_traceback(error), secrets).rstrip()
    return storable(text)


def storable(text: str) -> str:
    """Capped, and with no control character but the line break."""
    if len(text) > MAX_ERROR_LENGTH:
        half = MAX_ERROR_LENGTH // 2 - 10
        text = f"{text[:half]}\n[cut]\n{text[-half:]}"
    return "\n".join(map(printable, text.split("\n")))[:MAX_ERROR_LENGTH]
