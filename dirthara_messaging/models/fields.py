"""Columns that mean the same on every database, whatever its collation, character set and time zone."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.conf import settings
from django.db import models
from django.db.models.lookups import Exact, In
from django.utils import timezone

from .. import compat
from ..envelope import read_headers

if TYPE_CHECKING:
    from django.db.backends.ddl_references import Statement

    _CharField = models.CharField[Any, Any]
    _TextField = models.TextField[Any, Any]
    _DateTimeField = models.DateTimeField[Any, Any]
    _UUIDField = models.UUIDField[Any, UUID]
else:
    _CharField, _TextField = models.CharField, models.TextField
    _DateTimeField, _UUIDField = models.DateTimeField, models.UUIDField

_MYSQL_EXACT = " CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"


class ExactCharField(_CharField):
    def db_type(self, connection: compat.Connection) -> str:
        return f"{super().db_type(connection)}{_MYSQL_EXACT if connection.vendor == 'mysql' else ''}"


class _UnpaddedExact(Exact):
    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        column, column_params = self.process_lhs(compiler, connection)
        value, value_params = self.process_rhs(compiler, connection)
        return f"CONCAT({column}, '|') = CONCAT({value}, '|')", (*column_params, *value_params)


class _UnpaddedIn(In):
    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        if not (isinstance(self.rhs, list) and self.rhs and all(isinstance(each, str) for each in self.rhs)):
            return self.as_sql(compiler, connection)
        column, params = self.process_lhs(compiler, connection)
        values = [f"{each}|" for each in self.rhs]
        return f"CONCAT({column}, '|') IN ({', '.join(['%s'] * len(values))})", (*params, *values)


def unpadded(field: ExactCharField) -> ExactCharField:
    """Make filters tell "a" from "a ", which MySQL's binary collation does not. They then use no index of the field."""
    field.register_lookup(_UnpaddedExact)
    field.register_lookup(_UnpaddedIn)
    return field


class ExactTextField(_TextField):
    def db_type(self, connection: compat.Connection) -> str:
        return f"{super().db_type(connection)}{_MYSQL_EXACT if connection.vendor == 'mysql' else ''}"


class HeadersField(ExactTextField):
    """A dict as JSON text, which unlike jsonb takes NUL. Empty headers are stored as NULL."""

    def from_db_value(self, value: str | None, expression: object, connection: object) -> Any:
        return self.to_python(value)

    def to_python(self, value: Any) -> Any:
        return read_headers(value) if value and isinstance(value, str) else value or {}

    def get_prep_value(self, value: Any) -> str | None:
        return json.dumps(value) if value else None

    def value_to_string(self, obj: models.Model) -> str:
        return json.dumps(self.value_from_object(obj))


class MessageIdField(_UUIDField):
    """Hyphenated wherever it is text, so that the dispatcher passes it on as it reads it."""

    def db_type(self, connection: compat.Connection) -> str:
        types = {"postgresql": "uuid", "mysql": "char(36) CHARACTER SET ascii COLLATE ascii_bin"}
        return types.get(connection.vendor, "char(36)")

    def get_db_prep_value(self, value: Any, connection: compat.Connection, prepared: bool = False) -> Any:
        value = self.to_python(value)
        return value if value is None or connection.vendor == "postgresql" else str(value)


class UTCDateTimeField(_DateTimeField):
    """Stored in UTC even when USE_TZ is off or the connection has a TIME_ZONE."""

    def get_prep_value(self, value: Any) -> Any:
        value = super().get_prep_value(value)
        return timezone.make_aware(value, timezone.get_default_timezone()) if _is_naive(value) else value

    def get_db_prep_value(self, value: Any, connection: compat.Connection, prepared: bool = False) -> Any:
        value = value if prepared else self.get_prep_value(value)
        if not isinstance(value, datetime) or connection.vendor == "postgresql":
            return value
        return value.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")

    def from_db_value(self, value: datetime | None, expression: object, connection: Any) -> datetime | None:
        if value is None or connection.vendor == "postgresql":
            return value
        value = value.replace(tzinfo=UTC)
        return value if settings.USE_TZ else timezone.make_naive(value, timezone.get_default_timezone())


def _is_naive(value: object) -> bool:
    return isinstance(value, datetime) and timezone.is_naive(value)


class UTCNow(models.Func):
    """The database's clock, as UTCDateTimeField stores it."""

    template = "STATEMENT_TIMESTAMP()"
    output_field = UTCDateTimeField()
    allowed_default = True

    def as_mysql(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        return self.as_sql(compiler, connection, template="UTC_TIMESTAMP(6)")

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        # Times compare as text there, so the clock's three decimals are padded to six.
        return self.as_sql(compiler, connection, template="STRFTIME('%%%%Y-%%%%m-%%%%d %%%%H:%%%%M:%%%%f000')")


class EmptyText(models.Func):
    """As an expression, because MySQL refuses a literal as a text column's default."""

    template = "''"
    output_field = ExactTextField()


class SparseIndex(models.Index):
    """Leaves out the rows whose first field is NULL, on the databases that can."""

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> "Statement":
        sparse = compat.supports_partial_indexes(schema_editor.connection)
        condition = models.Q(**{f"{self.fields[0]}__isnull": False}) if sparse else None
        index = models.Index(fields=self.fields, name=self.name, condition=condition)
        return index.create_sql(model, schema_editor, using, **kwargs)
