import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from ..exceptions import InvalidMessageType, UnreadableMessage, UnserializableMessage, dotted
from ..schema import MAX_NESTING
from .compare import Difference, TooDeep, difference, parts
from .shapes import Hooks, ValueCodec, is_secret

# Decoding errors that are safe to show. Others, from an enum or a validator, may quote the value.
_QUOTES_NO_VALUE = re.compile(
    r"Expected `[\w |]+`(, got `\w+`)?|Object missing required field `\w+`|Invalid (enum value|UUID|decimal"
    r" string|RFC3339 encoded \w+|base64 encoded string)|JSON is malformed: [\w ]+|Input data was truncated"
)
_PATH = re.compile(r" - at `(?:key` in `)?\$([^`]*)`$")


class Codec:
    """Encodes and decodes the values of one annotation."""

    def __init__(self, annotation: Any, codecs: Mapping[type, ValueCodec]) -> None:
        self.label = dotted(annotation) if isinstance(annotation, type) else str(annotation)
        self._hooks = Hooks(codecs)
        self._encoder = msgspec.json.Encoder(enc_hook=self._hooks.encode)
        try:
            self._decode = self._hooks.decoder(annotation)
        except (InvalidMessageType, TypeError, NameError) as error:
            raise InvalidMessageType(f"{self.label} cannot be stored: {error}.") from None

    def encode(self, value: object) -> bytes:
        """The value as JSON, once it is known to decode to the same value."""
        try:
            payload = self._encoder.encode(value)
        except Exception:
            raise self._refusal(*self._unencodable(value)) from None
        try:
            found = difference(value, self._decode(payload), self._hooks.codecs)
        except (TooDeep, RecursionError):
            raise self._refusal("", _TOO_DEEP) from None
        except Exception as error:
            path, reason = _explain(error)
            # msgspec writes NaN and infinity as null.
            hint = " NaN and infinity count as None." if "`float`, got `null`" in reason else ""
            raise self._refusal(path, f"does not match its annotation ({reason}). {_REMEDY}{hint}") from None
        if found:
            raise self._refusal(found.path, _complaint(found))
        return payload

    def write(self, data: object) -> bytes:
        """Any data as JSON, unchecked."""
        return self._encoder.encode(data)

    def decode(self, payload: bytes) -> Any:
        try:
            return self._decode(payload)
        except Exception as error:
            path, reason = _explain(error)
            raise UnreadableMessage(f"The payload does not fit {self.label}{path}: {reason}.") from None

    def _refusal(self, path: str, complaint: str) -> UnserializableMessage:
        return UnserializableMessage(f"{self.label}{path} {complaint}")

    def _unencodable(self, value: Any) -> tuple[str, str]:
        """Descend to the innermost value that the encoder refuses."""
        path = ""
        for _ in range(MAX_NESTING):
            if isinstance(value, str):
                return path, "holds a lone surrogate, which is not Unicode text. Send bytes instead."
            if is_secret(value):
                return path, _secret(value)
            try:
                step, value = next(part for part in parts(value) if not self._encodes(part[1]))
            except InvalidMessageType as error:
                return path, f"cannot be stored: {error}."
            except AttributeError as error:
                return (
                    path,
                    f"lacks the attribute {error.name!r}. Keep each __init__ parameter under its name.",
                )
            except Exception:
                return path, f"holds a {dotted(type(value))} that cannot be written as JSON. {_REMEDY}"
            path += step
        return "", _TOO_DEEP

    def _encodes(self, value: object) -> bool:
        try:
            self._encoder.encode(value)
        except Exception:
            return False
        return True


_REMEDY = "Give it a value of exactly its annotated type."
_NOT_FINITE = "is NaN or infinity, which JSON cannot hold. Use None."
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep, or contains itself. Flatten it."


def _secret(value: object) -> str:
    return (
        f"is a {type(value).__name__}, and payloads are stored unencrypted."
        " Send an id by which the receiver can look the secret up."
    )


def _complaint(found: Difference) -> str:
    sent, back = found.sent, found.back
    if is_secret(sent):
        return _secret(sent)
    if isinstance(sent, float | Decimal) and not Decimal(sent).is_finite():
        return _NOT_FINITE
    if type(sent) is not type(back):
        return f"is of type {type(sent).__name__}, but would come back as {type(back).__name__}. {_REMEDY}"
    return "would not come back the same. Annotate what it holds, and keep __init__ from changing or inventing it."


def _explain(error: BaseException) -> tuple[str, str]:
    """The path and the reason of a decoding error, without any value that it quotes."""
    path = ""
    while isinstance(error, msgspec.DecodeError):
        if found := _PATH.search(str(error)):
            path += found[1]
        if reason := _QUOTES_NO_VALUE.match(str(error)):
            return path, reason[0]
        if error.__cause__ is None:
            return path, "invalid value"
        error = error.__cause__
        if isinstance(error.__cause__, msgspec.DecodeError):
            error = error.__cause__
    if hasattr(error, "errors") and type(error).__module__.startswith("pydantic"):
        first = error.errors()[0]
        return path + "".join(f".{step}" for step in first["loc"][:1]), first["type"].replace("_", " ")
    return path, f"{type(error).__name__} was raised"
