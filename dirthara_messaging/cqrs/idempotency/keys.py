"""How a command's class says which commands are the same: by a method, by marked fields, or not at all."""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

import msgspec
from django.db.models import Model

from ...codec import Codec, ValueCodec
from ...codec.keys import Incomparable, canonical, compared_fields
from ...exceptions import InvalidIdempotencyKey, InvalidMessageType, dotted

METHOD = "idempotency_key"
_USABLE = "Use text, an integer, a UUID, or a tuple of those."


class IdempotencyKey:
    """Marks a field of a command as part of its key: `request_id: Annotated[str, IdempotencyKey]`."""


class KeyStrategy:
    def __init__(self, cls: type, marked: Mapping[str, Any], codecs: Mapping[type, ValueCodec]) -> None:
        """With no `marked` fields, the key method decides."""
        self.label = dotted(cls)
        self.marked = dict(sorted(marked.items()))
        self._codecs = codecs
        for name, annotation in marked.items():
            self._require_usable(name, annotation)
        try:
            self._others = [name for name in compared_fields(cls) if name not in marked] if marked else []
        except (InvalidMessageType, NameError):
            self._others = [name for name in _annotations(cls) if name not in marked]

    def __str__(self) -> str:
        return f"fields {', '.join(self.marked)}" if self.marked else f"method {METHOD}()"

    def digests(self, command: Any, scope: str, tenant: str | None = None) -> tuple[str, str] | None:
        """Hashes of the key within its scope and tenant, and of the other fields. None when there is no key."""
        if self.marked:
            parts = {name: _as_annotated(getattr(command, name), hint) for name, hint in self.marked.items()}
        else:
            parts = {f"{METHOD}()": command.idempotency_key()}
        if any(part is None for part in parts.values()):
            return None
        key = [self._key_text(name, part) for name, part in parts.items()]
        remedy = f"Pass plain data, or let an {METHOD}() method decide which commands are the same."
        others = [f"{name}={self._text(name, getattr(command, name), remedy)}" for name in sorted(self._others)]
        # A tenant's text is in quotes, which a scope never is.
        owner = [canonical(tenant, self._codecs)] if tenant else []
        return _digest([*owner, scope, *key]), _digest(others)

    def _key_text(self, name: str, part: object) -> str:
        if isinstance(part, float | Model):
            raise InvalidIdempotencyKey(f"{self.label}.{name} is a {dotted(type(part))}, which is no key. {_USABLE}")
        if _is_empty(part):
            raise InvalidIdempotencyKey(
                f"{self.label}.{name} is empty, so it would make unrelated commands one. For no check, use None."
            )
        return self._text(name, part, _USABLE)

    def _text(self, name: str, value: object, remedy: str) -> str:
        try:
            return canonical(value, self._codecs)
        except Incomparable as what:
            raise InvalidIdempotencyKey(
                f"{self.label}.{name} holds {what}, which cannot be compared with a later command's. {remedy}"
            ) from None

    def _require_usable(self, name: str, annotation: Any) -> None:
        is_untyped = get_args(annotation)[:1] == (Any,)
        if not is_untyped and not any(part in (float, object) for part in _walk(annotation)):
            with suppress(InvalidMessageType):
                Codec(annotation, self._codecs)
                return
        raise InvalidIdempotencyKey(
            f"{self.label}.{name} is marked as an IdempotencyKey, but its type makes no stable key. {_USABLE}"
        )


def key_source(cls: type) -> dict[str, Any] | None:
    """The marked fields with their annotations; no fields for a key method; None for a command without a key."""
    method = getattr(cls, METHOD, None)
    if callable(method):
        if inspect.iscoroutinefunction(method):
            raise InvalidIdempotencyKey(f"{dotted(cls)}.{METHOD}() is async. Make it a plain method.")
        return {}
    annotations = _annotations(cls)
    for name, default in _defaults(cls).items():
        if _is_mark(default):
            raise InvalidIdempotencyKey(
                f"{dotted(cls)}.{name} has IdempotencyKey as its default, where it would guard nothing."
                f" Write it as {name}: Annotated[..., IdempotencyKey]."
            )
    marked = {name: hint for name, hint in annotations.items() if any(map(_is_mark, _walk(hint)))}
    if not marked and (method is not None or METHOD in annotations):
        raise InvalidIdempotencyKey(
            f"{dotted(cls)}.{METHOD} is neither a method nor marked, so it would guard nothing."
            " Annotate it as Annotated[str, IdempotencyKey], or make it a method."
        )
    return marked or None


def _defaults(cls: type) -> dict[str, object]:
    try:
        return {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}
    except (ValueError, TypeError, NameError):
        return dict(vars(cls))


def _annotations(cls: type) -> dict[str, Any]:
    """The annotations of the class, its bases and its __init__.

    They are resolved one at a time, since some may name a class that only a type checker imports.
    """
    initializer = inspect.getattr_static(cls, "__init__")
    owners: list[Any] = [base for base in reversed(cls.__mro__) if base.__module__ != "pydantic.main"]
    found: dict[str, Any] = {}
    for owner in [initializer, *owners] if inspect.isfunction(initializer) else owners:
        namespace = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        for name, annotation in inspect.get_annotations(owner).items():
            holder = SimpleNamespace(__annotations__={name: annotation})
            try:
                hint = get_type_hints(holder, namespace, dict(vars(cls)) | namespace, include_extras=True)[name]
            except (NameError, AttributeError, TypeError) as error:
                if IdempotencyKey.__name__ in str(annotation):
                    raise InvalidIdempotencyKey(
                        f"The annotation of {dotted(cls)}.{name} cannot be resolved: {error}."
                        " Import what it names at the top of the module, outside TYPE_CHECKING."
                    ) from None
                hint = Any
            found[name] = hint
    found.pop("return", None)
    return found


def _walk(annotation: Any, above: tuple[Any, ...] = ()) -> Iterator[Any]:
    yield annotation
    # `type Alias = ...` keeps what it stands for in __value__.
    is_alias = type(annotation).__name__ == "TypeAliasType"
    for part in (annotation.__value__,) if is_alias else get_args(annotation):
        if not any(part is outer for outer in above):
            yield from _walk(part, (*above, annotation))


def _is_mark(part: object) -> bool:
    return part is IdempotencyKey or isinstance(part, IdempotencyKey)


def _as_annotated(value: object, annotation: Any) -> object:
    """Text in a field of another type, such as a UUID in capitals, makes the same key as the value itself."""
    if isinstance(value, str):
        with suppress(msgspec.ValidationError, TypeError, UnicodeError):
            converted = msgspec.convert(value.strip(), annotation, strict=False)
            return value if converted is None or isinstance(converted, str) else converted
    return value


def _is_empty(part: object) -> bool:
    if isinstance(part, tuple | list):
        return not part or any(item is None or _is_empty(item) for item in part)
    if isinstance(part, str | bytes):
        return not part.strip()
    return isinstance(part, Mapping | set | frozenset) and not part


def _digest(texts: list[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()
