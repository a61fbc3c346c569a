"""Build a destination's transport, or a source's reader, from its settings."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from django.utils.module_loading import import_string

from ..conf import Destination, Problems, Source
from ..conf.problems import Mistake, suggest
from ..conf.settings import secrets_in
from ..exceptions import dotted
from ..registry import resolve
from ..text import redact
from .base import Transport
from .reader import Reader

_T = TypeVar("_T")

TRANSPORTS = {
    "log": "log.LogTransport",
    "redis": "redis.RedisTransport",
    "rabbitmq": "rabbitmq.RabbitMQTransport",
    "kafka": "kafka.KafkaTransport",
    "webhook": "webhook.WebhookTransport",
    # These two send nothing, so they have no class.
    "local": "",
    "none": "",
}
READERS = {"redis": "redis.RedisReader", "rabbitmq": "rabbitmq.RabbitMQReader", "kafka": "kafka.KafkaReader"}


def build(
    base: type[_T],
    builtins: Mapping[str, str],
    reference: Any,
    options: Mapping[str, Any],
    place: tuple[str, ...],
    problems: Problems,
) -> _T | None:
    """An instance of the built-in or dotted class, or None with the reason added to `problems`."""
    key = (*place, "TRANSPORT")
    if not isinstance(reference, str) or "." in reference:
        cls = resolve(reference, key, problems)
    elif reference not in builtins:
        problems.add(Mistake.BAD_PATH, key, f"is neither built in nor a dotted path. {suggest(reference, builtins)}")
        return None
    else:
        try:
            cls = import_string(f"{__package__}.{builtins[reference]}")
        except ImportError as error:
            complaint = f'needs the package {error.name}. Install dirthara-messaging with its extra "{reference}".'
            problems.add(Mistake.MISSING_EXTRA, key, complaint)
            return None
    if cls is None:
        return None
    if not (isinstance(cls, type) and issubclass(cls, base)):
        problems.add(Mistake.BAD_TRANSPORT, key, f"must name a subclass of {dotted(base)}.")
        return None
    if _has_unknown_options(cls, options, place, problems):
        return None
    try:
        return cls(**options)
    except Exception as error:
        reason = redact(str(error), secrets_in(options)).rstrip(".")
        problems.add(Mistake.BAD_TRANSPORT, (*place, "OPTIONS"), f"cannot build {cls.__name__}: {reason}.")
        return None


def _has_unknown_options(cls: type, options: Mapping[str, Any], place: tuple[str, ...], problems: Problems) -> bool:
    parameters = inspect.signature(cls).parameters
    if not parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return False
    unknown = [name for name in options if name not in parameters]
    for name in unknown:
        complaint = f"is no option of {cls.__name__}. {suggest(name, parameters)}"
        problems.add(Mistake.BAD_TRANSPORT, (*place, "OPTIONS", name), complaint)
    return bool(unknown)


def build_transport(destination: Destination) -> Transport:
    problems = Problems()
    transport = try_transport(destination, problems)
    problems.raise_any()
    assert transport is not None
    return transport


def try_transport(destination: Destination, problems: Problems) -> Transport | None:
    place = ("DESTINATIONS", destination.name)
    transport = build(Transport, TRANSPORTS, destination.transport, destination.options, place, problems)  # type: ignore[type-abstract]
    if transport is not None:
        transport.send_timeout = destination.policy.send_timeout
    return transport


def build_reader(source: Source) -> Reader:
    problems = Problems()
    reader = try_reader(source, problems)
    problems.raise_any()
    assert reader is not None
    return reader


def try_reader(source: Source, problems: Problems) -> Reader | None:
    return build(Reader, READERS, source.transport, source.options, ("SOURCES", source.name), problems)  # type: ignore[type-abstract]
