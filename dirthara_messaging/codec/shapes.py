"""Teach msgspec the classes that it does not know: plain classes, pydantic models and CODECS."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from datetime import date
from functools import cache, partial
from typing import Any, NamedTuple, get_origin, get_type_hints

import msgspec
from django.db.models import Model, QuerySet
from django.utils.functional import Promise

from ..exceptions import InvalidMessageType, dotted
from .dates import standard_class, standard_value
from .numbers import Floats, WrittenFloat, write_json
from .pydantic_input import pydantic_input


class ValueCodec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def is_pydantic(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def is_secret(value: object) -> bool:
    """pydantic's SecretStr, SecretBytes and Secret."""
    return hasattr(type(value), "get_secret_value") and type(value).__module__.startswith("pydantic")


def _stands_in_for(cls: type) -> type | None:
    """The real class, for an annotation that was evaluated while freezegun had replaced date and datetime."""
    standard = standard_class(cls)
    return standard if standard and issubclass(standard, cls) else None


@cache
def init_struct(cls: type) -> type[msgspec.Struct]:
    """A Struct with the parameters of a plain class's __init__ as its fields."""
    if issubclass(cls, Model | QuerySet):
        raise InvalidMessageType(f"{dotted(cls)} is a model or a queryset. Use the primary key instead")
    initializer = inspect.getattr_static(cls, "__init__")
    if initializer is object.__init__ and cls.__new__ is object.__new__:
        return msgspec.defstruct(cls.__name__, [])
    remedy = 'Annotate each parameter of its __init__, or add it to DIRTHARA_MESSAGING["CODECS"]'
    if not inspect.isfunction(initializer):
        raise InvalidMessageType(f"{dotted(cls)} has no __init__ that describes its fields. {remedy}")
    hints = get_type_hints(initializer, include_extras=True)
    fields: list[Any] = []
    for name, parameter in list(inspect.signature(initializer).parameters.items())[1:]:
        if name not in hints or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise InvalidMessageType(f"{dotted(cls)} cannot be rebuilt from its parameter {name!r}. {remedy}")
        # UNSET leaves an absent field to __init__'s own default.
        optional = parameter.default is not parameter.empty
        fields.append((name, hints[name], msgspec.UNSET) if optional else (name, hints[name]))
    return msgspec.defstruct(cls.__name__, fields, kw_only=True)


@cache
def declared_fields(cls: type) -> tuple[str, ...] | None:
    """The fields of a dataclass, attrs class, Struct, NamedTuple or pydantic model."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    if is_pydantic(cls):
        return tuple(cls.model_fields)  # type: ignore[attr-defined]
    if issubclass(cls, tuple):
        return getattr(cls, "_fields", None)
    return cls.__struct_fields__ if issubclass(cls, msgspec.Struct) else None


def field_names(cls: type) -> tuple[str, ...]:
    declared = declared_fields(cls)
    return init_struct(cls).__struct_fields__ if declared is None else declared


class Hooks:
    def __init__(self, codecs: Mapping[type, ValueCodec]) -> None:
        self.codecs = codecs

    def encode(self, value: Any) -> Any:
        cls: type = type(value)
        if cls in self.codecs:
            return self.codecs[cls].encode(value)
        if isinstance(value, str | Promise):
            return str.__str__(str(value))
        if isinstance(value, date):
            return standard_value(value)
        if isinstance(value, WrittenFloat):
            return msgspec.Raw(value.text)
        if is_pydantic(cls):
            return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True, warnings="error"))
        return {name: getattr(value, name) for name in init_struct(cls).__struct_fields__}

    def decoder(self, annotation: Any) -> Callable[[bytes], Any]:
        """Raises unless every class inside the annotation can be rebuilt."""
        custom = self._custom_classes(annotation)
        # Not strict, so that a number which another service sends as text is read as a number. While freezegun is
        # on, msgspec does not list its dates as custom classes, but still needs the hook for them.
        direct = msgspec.json.Decoder(annotation, strict=False, dec_hook=partial(self._build, Floats()))
        return partial(self._decode, annotation) if custom else direct.decode

    def _decode(self, annotation: Any, payload: bytes) -> Any:
        floats = Floats()
        hook = partial(self._build, floats)
        return msgspec.json.Decoder(annotation, strict=False, dec_hook=hook, float_hook=floats.read).decode(payload)

    def _build(self, floats: Floats, annotation: Any, data: Any) -> Any:
        cls = get_origin(annotation) or annotation
        if cls is object:
            return data
        data = floats.as_written(data)
        if cls in self.codecs:
            return self.codecs[cls].decode(data)
        if is_pydantic(cls):
            return cls.model_validate_json(write_json(pydantic_input(cls).fit(data, has_floats=bool(floats))))
        try:
            if real := _stands_in_for(cls):
                return self._decode(real, write_json(data))
            fields = self._decode(init_struct(cls), write_json(data))
        except msgspec.ValidationError as error:
            # msgspec adds the outer path to a ValueError, but not to an error of its own.
            raise ValueError from error
        given = msgspec.structs.asdict(fields)
        return cls(**{name: value for name, value in given.items() if value is not msgspec.UNSET})

    def _custom_classes(self, annotation: Any) -> set[type]:
        """The classes inside the annotation that msgspec does not know. Raises unless each can be rebuilt."""
        seen: set[int] = set()
        visited: list[object] = []  # Keeps each node alive, so that no other object gets its id.
        custom: set[type] = set()
        pending: list[Any] = [msgspec.inspect.type_info(annotation)]
        while pending:
            node = pending.pop()
            if id(node) in seen:
                continue
            seen.add(id(node))
            visited.append(node)
            if isinstance(node, msgspec.inspect.CustomType):
                cls = get_origin(node.cls) or node.cls
                is_new = cls not in custom
                custom.add(cls)
                if is_new and not (cls is object or cls in self.codecs or is_pydantic(cls) or _stands_in_for(cls)):
                    pending.append(msgspec.inspect.type_info(init_struct(cls)))
            elif isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field):
                pending.extend(msgspec.structs.astuple(node))
            elif isinstance(node, tuple):
                pending.extend(node)
        return custom
