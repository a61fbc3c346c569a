"""What the producer and the consumer share: the option "config", the log and errors."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from ...conf import values
from ...exceptions import TransportUnavailable
from ..options import option

# Apart from ours, as librdkafka logs every failed attempt to connect.
client_logger = logging.getLogger("confluent_kafka")
client_logger.addHandler(logging.NullHandler())

# With any of these a new client would connect, read a file or ask for a token.
_CONNECTING = ("bootstrap.", "metadata.broker.", "security.", "sasl.", "ssl", "oauth", "plugin.", "debug")


def read_config(given: object, needs: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    config = dict(option("config", given, values.mapping))
    if not config.get("bootstrap.servers") and not config.get("metadata.broker.list"):
        raise ValueError('"config" needs "bootstrap.servers"')
    for name, allowed in needs.items():
        if str(config.get(name, allowed[0])).strip().lower() not in allowed:
            raise ValueError(f'"config" cannot change "{name}", which must be {allowed[0]}. Remove it')
        config[name] = allowed[0]
    return config


def check_properties(client: Any, config: Mapping[str, Any]) -> None:
    # Properties are checked in order before the client starts, so a last, unknown one keeps it from connecting.
    each_alone = {**config, "end.of.check": "yes"}
    # Only a client that starts checks that they fit together, as "retries" must with idempotence.
    together = {name: value for name, value in config.items() if not name.startswith(_CONNECTING)}
    for properties in (each_alone, together | {"log_level": 0}):
        try:
            client(properties)
        except KafkaException as error:
            if "end.of.check" not in (reason := error.args[0].str()):
                raise ValueError(f'in "config": {reason}') from None


def outage(error: KafkaError, detail: str = "") -> TransportUnavailable:
    return TransportUnavailable(f"Kafka: {error.name()}: {error.str()}{detail and f' ({detail})'}")
