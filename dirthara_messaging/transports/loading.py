"""Build a destination's transport, or a source's reader, from its settings."""

from ..conf import DestinationSettings, Problems, Source
from ..conf.problems import Mistake
from ..registry.plugins import PluginKind
from .base import Transport
from .reader import Reader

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


def _kind(base: type, builtins: dict[str, str]) -> PluginKind:
    paths = {name: f"{__package__}.{path}" for name, path in builtins.items()}
    return PluginKind(base, "TRANSPORT", paths, Mistake.BAD_PATH, Mistake.BAD_TRANSPORT)


_TRANSPORT, _READER = _kind(Transport, TRANSPORTS), _kind(Reader, READERS)


def build_transport(destination: DestinationSettings) -> Transport:
    problems = Problems()
    transport = try_transport(destination, problems)
    problems.raise_any()
    assert transport is not None
    return transport


def try_transport(destination: DestinationSettings, problems: Problems) -> Transport | None:
    place = ("DESTINATIONS", destination.name)
    transport: Transport | None = _TRANSPORT.build(destination.transport, destination.options, place, problems)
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
    place = ("SOURCES", source.name)
    reader: Reader | None = _READER.build(source.transport, source.options, place, problems)
    return reader
