"""Produce messages to a Kafka topic."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from ...conf import values
from ...exceptions import MessageRefused, PermanentFailure
from ..options import option, timeout_option
from ..pipelined import Outcome, Outgoing, PipelinedTransport, Suspect
from ..wire import CONTENT_TYPE, trace_headers
from .client import check_properties, client_logger, outage, read_config

_HEADERS = {"content-type": CONTENT_TYPE}
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_INVALID = (KafkaError.INVALID_MSG, KafkaError.INVALID_RECORD, KafkaError.INVALID_TIMESTAMP)
_PRODUCER_DEFAULTS = {
    # The Java client's partitioner, so that one key has one partition whoever writes it.
    "partitioner": "murmur2_random",
    # Or a broker may make a mistyped topic, and confirm messages that nobody reads.
    "allow.auto.create.topics": False,
    # A missing topic is named in the error only after this long.
    "topic.metadata.propagation.max.ms": 1000,
}
# The guarantees rest on these, so "config" may not change them. The first value is the one that is set.
_PRODUCER_NEEDS = {
    "enable.idempotence": ("true",),
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
}


class KafkaTransport(PipelinedTransport):
    def __init__(self, *, config: Mapping[str, Any], topic: str, timeout: float = 10) -> None:
        self.timeout = timeout_option(timeout)
        self.topic = option("topic", topic, values.text)
        self._config = _PRODUCER_DEFAULTS | read_config(config, _PRODUCER_NEEDS)
        for name in ("message.timeout.ms", "delivery.timeout.ms", "transactional.id", "delivery.report.only.error"):
            if name in self._config:
                raise ValueError(f'"config" cannot set "{name}". Remove it; the option "timeout" limits a send')
        check_properties(Producer, self._config | {"message.timeout.ms": int(self.timeout * 1000)})
        self._producer: Any = None
        self._last_error = ""

    def transmit(self, messages: Sequence[Outgoing], deadline: float) -> Sequence[Outcome]:
        producer = self._connect()
        # flush() returns once every record has a report, good or bad, so only the reports count.
        reports: dict[int, KafkaError | None] = {}
        for index, (envelope, body) in enumerate(messages):
            report, headers = partial(_note, reports, index), _HEADERS | trace_headers(envelope)
            produce = partial(producer.produce, self.topic, body, envelope.key, on_delivery=report, headers=headers)
            try:
                try:
                    produce()
                except BufferError:
                    producer.flush(max(0, deadline - time.monotonic()))
                    produce()
            except BufferError:
                break
            except KafkaException as error:
                reports[index] = error.args[0]
        try:
            producer.flush(max(0, deadline - time.monotonic()))
        except KafkaException as error:
            self._on_error(error.args[0])
        silence = KafkaError(KafkaError._MSG_TIMED_OUT)
        errors = [reports.get(index, silence) for index in range(len(messages))]
        outcomes = [None if error is None else self._outcome(error) for error in errors]
        if codes := {error.code() for error in errors if error is not None}.difference(_TOO_LARGE, _INVALID):
            # What we gave up on must not be sent later. Only a new producer forgets a fatal error or a refused topic,
            # but ending one waits on a silent broker, so after a time-out it is kept.
            producer.purge(blocking=False)
            if codes != {KafkaError._MSG_TIMED_OUT}:
                self._producer = None
        else:
            self._last_error = ""
        return outcomes

    def _outcome(self, error: KafkaError) -> Exception:
        # A broker refuses a partition's whole record batch for one record in it.
        if error.code() in _TOO_LARGE:
            return Suspect(PermanentFailure(f"Kafka: {error.str()}. Raise message.max.bytes, then retry."))
        if error.code() in _INVALID:
            return Suspect(MessageRefused(f"Kafka: {error.str()}. A compacted topic needs a key."))
        return outage(error, self.topic if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART else self._last_error)

    def _connect(self) -> Any:
        if self._producer is None:
            self._last_error = ""
            config = {"logger": client_logger, "error_cb": self._on_error} | self._config
            try:
                self._producer = Producer(config | {"message.timeout.ms": int(self.exchange_timeout * 1000)})
            except KafkaException as error:
                raise outage(error.args[0]) from None
        return self._producer

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            producer.purge(blocking=False)


def _note(reports: dict[int, KafkaError | None], index: int, error: KafkaError | None, record: object) -> None:
    reports[index] = error
