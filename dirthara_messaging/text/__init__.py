"""Make text from users and from errors safe to store, log and print."""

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


def printable(text: str) -> str:
    """One line, with control characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def indented_json(payload: str) -> str:
    """Numbers and the order of fields stay as they are. What is no JSON, or would swell, stays as stored."""
    if len(payload) > MOST_CHARACTERS_INDENTED:
        return payload
    steps = (1 if char in "[{" else -1 for char in re.findall(r"[][{}]", _JSON_STRING.sub("", payload)))
    try:
        return payload if max(accumulate(steps), default=0) > MAX_NESTING else msgspec.json.format(payload)
    except msgspec.DecodeError:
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
