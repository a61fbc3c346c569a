"""Keep a handler's result for its duplicates: a model by its primary key, other values by the return annotation."""

import inspect
import json
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, Union, get_args, get_origin

from django.apps import apps
from django.db import router
from django.db.models import Model

from ...codec import Codec, ValueCodec
from ...conf import from_settings, get_settings
from ...exceptions import (
    InvalidMessageType,
    ResultUnavailable,
    UnreadableMessage,
    UnserializableMessage,
    UnserializableResult,
)
from ...registry import Handler, get_catalog

# No JSON text starts like this.
_MODEL = "model "


class Results:
    def __init__(self, handler: Handler) -> None:
        self.place = handler.place
        annotation = _without_models(handler.annotation("return"))
        try:
            # Encoding checks its work by decoding it, which must cost no query.
            self._writer = Codec(annotation, _codecs(_stand_in))
            self._reader = Codec(annotation, _codecs(_fetch))
        except InvalidMessageType as error:
            raise self._refusal(str(error)) from None

    def encode(self, result: object) -> str:
        if isinstance(result, Model):
            if result.pk is None or result._state.adding:
                raise self._refusal(f"The {result._meta.label} has no row. Save it, or return something else.")
            return _MODEL + json.dumps(_reference(result))
        try:
            encoded = self._writer.encode(result)
        except UnserializableMessage as error:
            raise self._refusal(str(error)) from None
        if len(encoded) > (limit := get_settings().policy.max_payload_bytes):
            raise self._refusal(f"It takes {len(encoded)} bytes, over MAX_PAYLOAD_BYTES ({limit}). Return an id.")
        return encoded.decode()

    def decode(self, stored: str) -> Any:
        try:
            if stored.startswith(_MODEL):
                return _fetch(json.loads(stored.removeprefix(_MODEL)))
            return self._reader.decode(stored.encode())
        except (UnreadableMessage, LookupError) as error:
            raise ResultUnavailable(
                f"{self.place} already ran under this idempotency key, but its result cannot be had. {error}"
            ) from None

    def _refusal(self, reason: str) -> UnserializableResult:
        return UnserializableResult(
            f"The result of {self.place} cannot be kept for a duplicate of its command. {reason}"
        )


def _without_models(annotation: Any) -> Any:
    """A model that is the whole result names its own class, so it may be a subclass or one of a union."""
    if annotation is inspect.Parameter.empty:
        return Any
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    rest = tuple(each for each in members if not (isinstance(each, type) and issubclass(each, Model)))
    return Union[rest] if rest else None  # noqa: UP007


@from_settings
def _codecs(load: Callable[[list[str]], Model]) -> Mapping[type, ValueCodec]:
    by_reference: dict[type, ValueCodec] = dict.fromkeys(apps.get_models(), ValueCodec(_reference, load))
    return by_reference | get_catalog().codecs


def _reference(instance: Model) -> list[str]:
    if instance.pk is None or instance._state.adding:
        raise InvalidMessageType(f"the {instance._meta.label} has no row")
    # The database that is written to: a replica may not have the row yet.
    database = router.db_for_write(type(instance), instance=instance)
    return [instance._meta.label, database, instance._meta.pk.value_to_string(instance)]


def _stand_in(reference: list[str]) -> Model:
    label, _, pk = reference
    model: type[Model] = apps.get_model(label)
    return model(pk=model._meta.pk.to_python(pk))


def _fetch(reference: list[str]) -> Model:
    label, database, pk = reference
    model: type[Model] = apps.get_model(label)
    found = model._base_manager.using(database).filter(pk=model._meta.pk.to_python(pk)).first()
    if found is None:
        raise LookupError(f"The {label} was deleted, or is newer than this transaction's snapshot.")
    return found
