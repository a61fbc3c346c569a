"""Teach msgspec the classes that it does not know: plain classes, pydantic models and CODECS."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, get_origin, get_type_hints

import msgspec
from django.db.models import Model, QuerySet
from django.utils.functional import Promise

from ..exceptions import InvalidMessageType, dotted


class ValueCodec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def is_pydantic(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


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
        if is_pydantic(cls):
            return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True, warnings="error"))
        return {name: getattr(value, name) for name in init_struct(cls).__struct_fields__}

    def decode(self, annotation: Any, data: Any) -> Any:
        cls = get_origin(annotation) or annotation
        if cls is object:
            return data
        if cls in self.codecs:
            return self.codecs[cls].decode(data)
        if is_pydantic(cls):
            return cls.model_validate_json(msgspec.json.encode(data))
        try:
            fields = msgspec.convert(data, init_struct(cls), strict=False, str_keys=True, dec_hook=self.decode)
        except msgspec.ValidationError as error:
            # msgspec adds the outer path to a ValueError, but not to an error of its own.
            raise ValueError from error
        given = msgspec.structs.asdict(fields)
        return cls(**{name: value for name, value in given.items() if value is not msgspec.UNSET})

    def require_storable(self, annotation: Any) -> None:
        """Raise unless every custom class inside the annotation can be rebuilt."""
        seen: set[int] = set()
        visited: list[object] = []  # Keeps each node alive, so that its id stays its own.
        plain: set[type] = set()
        pending: list[Any] = [msgspec.inspect.type_info(annotation)]
        while pending:
            node = pending.pop()
            if id(node) in seen:
                continue
            seen.add(id(node))
            visited.append(node)
            if isinstance(node, msgspec.inspect.CustomType):
                cls = get_origin(node.cls) or node.cls
                if not (cls is object or cls in self.codecs or cls in plain or is_pydantic(cls)):
                    plain.add(cls)
                    pending.append(msgspec.inspect.type_info(init_struct(cls)))
            elif isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field):
                pending.extend(msgspec.structs.astuple(node))
            elif isinstance(node, tuple):
                pending.extend(node)
