"""One message or event class: its name, version, key and codec."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from django.apps import apps

from ..codec import Codec
from ..codec.numbers import parse_json
from ..exceptions import UnreadableMessage


def default_name(cls: type) -> str:
    app = apps.get_containing_app_config(cls.__module__)
    return f"{app.label if app else cls.__module__.partition('.')[0]}.{cls.__name__}"


@dataclass(frozen=True, slots=True)
class MessageType:
    cls: type
    name: str
    codec: Codec
    version: int = 1
    key_field: str | None = None
    aliases: tuple[str, ...] = ()
    upcast: Callable[[int, Any], Any] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def decode(self, version: int, payload: bytes) -> Any:
        if version < self.version and self.upcast:
            try:
                data = parse_json(payload)
            except (msgspec.DecodeError, ValueError, RecursionError):
                raise UnreadableMessage(f"The payload of {self.name} is not JSON.") from None
            if (data := self.upcast(version, data)) is None:
                raise UnreadableMessage(f"The UPCAST of {self.name} returned None. Return the data.")
            payload = self.codec.write(data)
        return self.codec.decode(payload)
