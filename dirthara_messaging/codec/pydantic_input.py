"""Change parsed JSON into what a pydantic model reads correctly, guided by the model's core schema.

pydantic rounds a JSON number that it reads as a Decimal, but does not round a string. It also
writes a field under its serialization alias, but looks for it under its validation alias.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

Schema = Mapping[str, Any]

_FIELD_KINDS = ("model-field", "dataclass-field", "typed-dict-field")
# These kinds pass their input on to the schema under one of these keys.
_INNER = ("schema", "json_schema", "lax_schema", "arguments_schema")
# If a union has one of these as well as Decimal, the number must stay a number, or the wrong type would read it.
_COMPETING_TYPES = frozenset({"float", "str", "any"})


class _Field(NamedTuple):
    schema: Schema
    written_as: str
    read_from: list[list[str | int]]


class PydanticInput:
    def __init__(self, model: Any) -> None:
        self._root: Schema = model.__pydantic_core_schema__
        nodes = list(_nodes(self._root))
        self._definitions = {node["ref"]: node for node in nodes if isinstance(node.get("ref"), str)}
        self._has_decimals = any(node.get("type") == "decimal" for node in nodes)
        self._has_one_way_aliases = any(
            node.get("type") in _FIELD_KINDS and node.get("serialization_alias") != node.get("validation_alias")
            for node in nodes
        )

    def fit(self, data: Any, *, has_floats: bool) -> Any:
        needed = self._has_one_way_aliases or (has_floats and self._has_decimals)
        return self._fit(data, [self._root]) if needed else data

    def _fit(self, data: Any, schemas: list[Schema]) -> Any:
        """`schemas` are all those that may read the data: several inside a union."""
        if not schemas or not isinstance(data, float | list | dict):
            return data
        readers = [reader for schema in schemas for reader in self._readers(schema, data)]
        if isinstance(data, float):
            kinds = {reader["type"] for reader in readers}
            return repr(data) if "decimal" in kinds and not kinds & _COMPETING_TYPES else data
        if isinstance(data, list):
            return [
                self._fit(item, [schema for reader in readers for schema in _item_schemas(reader, index)])
                for index, item in enumerate(data)
            ]
        fields = [field for reader in readers for field in _fields(reader)]
        others = [schema for reader in readers if (schema := reader.get("values_schema", reader.get("extras_schema")))]
        data = _renamed(data, fields)
        by_key: dict[object, list[Schema]] = {}
        for field in fields:
            for path in field.read_from:
                by_key.setdefault(path[0], []).append(_at(path[1:], field.schema))
        return {key: self._fit(item, by_key.get(key, others)) for key, item in data.items()}

    def _readers(self, schema: Schema, data: Any, config: Schema | None = None) -> Iterator[Schema]:
        """Look through references, unions and wrappers. Each reader comes with its model's config."""
        config = schema.get("config", config)
        inner: Iterable[Any]
        if "schema_ref" in schema:
            inner = [self._definitions[schema["schema_ref"]]]
        elif isinstance(choices := schema.get("choices"), Mapping):
            name = schema["discriminator"]
            tag = data.get(name) if isinstance(data, dict) and isinstance(name, str) else None
            inner = [choices[tag]] if isinstance(tag, str | int) and tag in choices else choices.values()
        elif choices:
            inner = [choice[0] if isinstance(choice, tuple) else choice for choice in choices]
        else:
            inner = schema.get("steps", [])[:1] or [schema[key] for key in _INNER if isinstance(schema.get(key), dict)]
        if not inner:
            yield {**schema, "config": config or {}}
        for each in inner:
            yield from self._readers(each, data, config)


pydantic_input = cache(PydanticInput)


def _nodes(part: object) -> Iterator[Schema]:
    if isinstance(part, Mapping):
        yield part
        part = list(part.values())
    if isinstance(part, list | tuple):
        for each in part:
            yield from _nodes(each)


def _declared(reader: Schema) -> list[tuple[str, Schema]]:
    fields = reader.get("fields", reader.get("arguments_schema", []))
    return list(fields.items()) if isinstance(fields, Mapping) else [(field["name"], field) for field in fields]


def _item_schemas(reader: Schema, index: int) -> list[Schema]:
    items = reader.get("items_schema") or [field["schema"] for _, field in _declared(reader)]
    if isinstance(items, Mapping):
        return [items]
    index = min(index, reader.get("variadic_item_index", index))
    return items[index : index + 1]


def _fields(reader: Schema) -> Iterator[_Field]:
    config = reader["config"]
    for name, field in _declared(reader):
        # An alias is a key, a path, or a list of paths.
        alias = field.get("validation_alias", name) if config.get("validate_by_alias", True) else name
        paths: Any = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
        if config.get("validate_by_name", config.get("populate_by_name")):
            paths = [*paths, [name]]
        yield _Field(field["schema"], field.get("serialization_alias", name), paths)


def _at(path: list[str | int], schema: Schema) -> Schema:
    """A schema for a value that holds, at this path, one of the given schema."""
    for step in reversed(path):
        if isinstance(step, str):
            schema = {"type": "typed-dict", "fields": {step: {"schema": schema}}}
        else:
            schema = {"type": "tuple", "items_schema": [{"type": "any"}] * step + [schema]}
    return schema


def _renamed(data: dict[str, Any], fields: list[_Field]) -> dict[str, Any]:
    """Rename a key from a field's serialization alias to its validation alias, unless another field reads it."""
    read = {path[0] for field in fields for path in field.read_from}
    moved = dict(data)
    for field in fields:
        if field.written_as in data and field.written_as not in read:
            keys = [key for key, *rest in field.read_from if isinstance(key, str) and not rest]
            if keys and not any(path[0] in data for path in field.read_from):
                moved.pop(field.written_as, None)
                moved[keys[0]] = data[field.written_as]
    return moved
