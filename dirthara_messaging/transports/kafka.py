"""Kafka, out and in."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from ..conf import values
from ..exceptions import MessageRefused, PermanentFailure, TransportUnavailable
from .options import option, timeout_option
from .pipelined import Outcome, Outgoing, PipelinedTransport, Suspect
from .reader import Reader, as_text
from .wire import CONTENT_TYPE, Received

logger = logging.getLogger("dirthara_messaging.transports.kafka")
# Apart from ours, as librdkafka logs every failed attempt to connect.
_client_logger = logging.getLogger("confluent_kafka")
_client_logger.addHandler(logging.NullHandler())

_HEADERS: Any = [("content-type", CONTENT_TYPE.encode())]
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_INVALID = (KafkaError.INVALID_MSG, KafkaError.INVALID_RECORD, KafkaError.INVALID_TIMESTAMP)
_UNREACHABLE = (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION)
# The guarantees rest on these, so "config" may not change them. The first value is the one that is set.
_PRODUCER_NEEDS = {
    "enable.idempotence": ("true",),
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
}
_CONSUMER_NEEDS = {"enable.auto.commit": ("false",), "enable.partition.eof": ("true",)}
# For a name that is not UTF-8, headers() returns a broken list and sets an error as well. A call from C turns that
# into an exception. Python's own specialised call does not look, and the process crashes on the list.
_headers_of = methodcaller("headers")


def _config(given: object, needs: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    config = dict(option("config", given, values.mapping))
    if not config.get("bootstrap.servers") and not config.get("metadata.broker.list"):
        raise ValueError('"config" needs "bootstrap.servers"')
    for name, allowed in needs.items():
        if str(config.get(name, allowed[0])).strip().lower() not in allowed:
            raise ValueError(f'"config" cannot change "{name}", which must be {allowed[0]}. Remove it')
        config[name] = allowed[0]
    return config


def _check_properties(client: Any, config: Mapping[str, Any]) -> None:
    """Properties are checked in order before the client starts, so a last, unknown one keeps it from connecting."""
    try:
        client({**config, "end.of.check": "yes"})
    except KafkaException as error:
        if "end.of.check" not in (reason := error.args[0].str()):
            raise ValueError(f'in "config": {reason}') from None


def _outage(error: KafkaError, detail: str = "") -> TransportUnavailable:
    return TransportUnavailable(f"Kafka: {error.name()}: {error.str()}{detail and f' ({detail})'}")


class KafkaTransport(PipelinedTransport):
    def __init__(self, *, config: Mapping[str, Any], topic: str, timeout: float = 10) -> None:
        self.timeout = timeout_option(timeout)
        self.topic = option("topic", topic, values.text)
        # The Java client's partitioner, so that one key has one partition whoever writes it.
        self._config = {"partitioner": "murmur2_random"} | _config(config, _PRODUCER_NEEDS)
        for name in ("message.timeout.ms", "delivery.timeout.ms", "transactional.id", "delivery.report.only.error"):
            if name in self._config:
                raise ValueError(f'"config" cannot set "{name}". Remove it; the option "timeout" limits a send')
        _check_properties(Producer, self._config)
        self._producer: Any = None
        self._last_error = ""

    def transmit(self, messages: Sequence[Outgoing], deadline: float) -> Sequence[Outcome]:
        producer = self._connect()
        # flush() returns once every record has a report, good or bad, so only the reports count.
        reports: dict[int, KafkaError | None] = {}
        for index, (envelope, body) in enumerate(messages):
            report = partial(_note, reports, index)
            produce = partial(producer.produce, self.topic, body, envelope.key, on_delivery=report, headers=_HEADERS)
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
        return _outage(error, self._last_error)

    def _connect(self) -> Any:
        if self._producer is None:
            self._last_error = ""
            config = {"logger": _client_logger, "error_cb": self._on_error} | self._config
            try:
                self._producer = Producer(config | {"message.timeout.ms": int(self.patience * 1000)})
            except KafkaException as error:
                raise _outage(error.args[0]) from None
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


def _message(record: Any, position: str) -> Received:
    try:
        headers = {name: as_text(value) for name, value in _headers_of(record) or () if value is not None}
    except (SystemError, UnicodeDecodeError):
        headers = {}
    key = record.key()
    return Received(record.value() or b"", headers, as_text(key) if key else None, position)


class KafkaReader(Reader):
    reads_ahead = True

    def __init__(self, *, config: Mapping[str, Any], topic: str, group: str | None = None, timeout: float = 10) -> None:
        self.topic = option("topic", topic, values.text)
        self._timeout = timeout_option(timeout)
        self._config = {"auto.offset.reset": "earliest"} | _config(config, _CONSUMER_NEEDS)
        self._config["group.id"] = option("group", group or self._config.get("group.id"), values.text)
        _check_properties(Consumer, self._config)
        self._consumer: Any = None
        self._failure: TransportUnavailable | None = None
        # The partitions that are ours and not read to their end. None until the group has shared them out.
        self._unfinished: set[int] | None = None
        # For each batch, the next offset of each of its partitions.
        self._unacknowledged: deque[dict[int, int]] = deque()

    def receive(self, limit: int, wait: float) -> Sequence[Received]:
        try:
            consumer = self._connect()
            # consume() alone would wait for a full batch.
            first = consumer.poll(wait)
            records = [] if first is None else [first, *(consumer.consume(limit - 1, 0) if limit > 1 else ())]
        except KafkaException as error:
            raise _outage(error.args[0]) from None
        if self._failure:
            raise self._failure
        messages, offsets = [], {}
        for record in records:
            partition = record.partition()
            if (event := record.error()) is None:
                offset = record.offset()
                offsets[partition] = offset + 1
                messages.append(_message(record, f"{partition}:{offset}"))
                if self._unfinished is not None:
                    self._unfinished.add(partition)
            elif event.code() != KafkaError._PARTITION_EOF:
                raise _outage(event)
            elif self._unfinished:
                self._unfinished.discard(partition)
        if offsets:
            self._unacknowledged.append(offsets)
        return messages

    def acknowledge(self) -> None:
        offsets = [TopicPartition(self.topic, *each) for each in self._unacknowledged.popleft().items()]
        try:
            # A commit that is lost only makes repeats, and close() waits for those that are under way.
            self._consumer.commit(offsets=offsets, asynchronous=True)
        except KafkaException as error:
            raise _outage(error.args[0]) from None

    def is_drained(self) -> bool:
        return self._unfinished == set()

    def _connect(self) -> Any:
        if self._consumer is None:
            callbacks = {"logger": _client_logger, "error_cb": self._on_error, "on_commit": self._on_commit}
            self._consumer = Consumer(callbacks | self._config)
            # Without this, a cluster that is silent or lacks the topic would look like an empty topic.
            if error := self._consumer.list_topics(self.topic, self._timeout).topics[self.topic].error:
                raise _outage(error, self.topic)
            self._consumer.subscribe([self.topic], on_assign=self._on_assign, on_revoke=self._on_revoke)
        return self._consumer

    def _on_assign(self, consumer: object, partitions: Sequence[TopicPartition]) -> None:
        self._unfinished = (self._unfinished or set()) | {each.partition for each in partitions}

    def _on_revoke(self, consumer: object, partitions: Sequence[TopicPartition]) -> None:
        self._unfinished = (self._unfinished or set()) - {each.partition for each in partitions} or None

    def _on_error(self, error: KafkaError) -> None:
        if error.fatal() or error.code() in _UNREACHABLE:
            self._failure = _outage(error)

    def _on_commit(self, error: KafkaError | None, partitions: object) -> None:
        if error:
            logger.warning('Kafka took no offsets of "%s" (%s). Repeats will be skipped.', self.topic, error.name())

    def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close()
