"""Kafka, out and in."""

import logging
import threading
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
from .reader import TOMBSTONE, Reader, ReceivedBatch, as_text
from .wire import CONTENT_TYPE, Received, trace_headers

logger = logging.getLogger("dirthara_messaging.transports.kafka")
# Apart from ours, as librdkafka logs every failed attempt to connect.
_client_logger = logging.getLogger("confluent_kafka")
_client_logger.addHandler(logging.NullHandler())

_HEADERS = {"content-type": CONTENT_TYPE}
_CLOSE_SECONDS = 2
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_INVALID = (KafkaError.INVALID_MSG, KafkaError.INVALID_RECORD, KafkaError.INVALID_TIMESTAMP)
_UNREACHABLE = (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION)
_PRODUCER_DEFAULTS = {
    # The Java client's partitioner, so that one key has one partition whoever writes it.
    "partitioner": "murmur2_random",
    # Or a broker may make a mistyped topic, and confirm messages that nobody reads.
    "allow.auto.create.topics": False,
    # A missing topic is named in the error only after this long.
    "topic.metadata.propagation.max.ms": 1000,
}
# With any of these a new client would connect, read a file or ask for a token.
_CONNECTING = ("bootstrap.", "metadata.broker.", "security.", "sasl.", "ssl", "oauth", "plugin.", "debug")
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


def _outage(error: KafkaError, detail: str = "") -> TransportUnavailable:
    return TransportUnavailable(f"Kafka: {error.name()}: {error.str()}{detail and f' ({detail})'}")


class KafkaTransport(PipelinedTransport):
    def __init__(self, *, config: Mapping[str, Any], topic: str, timeout: float = 10) -> None:
        self.timeout = timeout_option(timeout)
        self.topic = option("topic", topic, values.text)
        self._config = _PRODUCER_DEFAULTS | _config(config, _PRODUCER_NEEDS)
        for name in ("message.timeout.ms", "delivery.timeout.ms", "transactional.id", "delivery.report.only.error"):
            if name in self._config:
                raise ValueError(f'"config" cannot set "{name}". Remove it; the option "timeout" limits a send')
        _check_properties(Producer, self._config | {"message.timeout.ms": int(self.timeout * 1000)})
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
        return _outage(error, self.topic if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART else self._last_error)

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
        logger.error('The record %s of "%s" is read without headers: a name is not UTF-8.', position, record.topic())
        headers = {}
    key, value = record.key(), record.value()
    if value is None:
        headers[TOMBSTONE] = "true"
    return Received(value or b"", headers, as_text(key) if key else None, position)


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
        self._unassigned_since = 0.0
        # The offset that should come next in each partition, where the group has one.
        self._expected: dict[int, int] = {}
        # For each batch, the next offset of each of its partitions.
        self._unacknowledged: deque[dict[int, int]] = deque()

    def receive(self, limit: int, wait: float) -> Sequence[Received]:
        batch, offsets = ReceivedBatch(limit), dict[int, int]()
        try:
            consumer = self._connect()
            # consume() alone would wait for a full batch.
            records = [] if (first := consumer.poll(wait)) is None else [first]
            while records:
                for record in records:
                    self._take(record, batch, offsets)
                records = consumer.consume(count, 0) if (count := batch.room()) else []
        except KafkaException as error:
            raise _outage(error.args[0]) from None
        if self._failure:
            raise self._failure
        if batch.messages:
            self._unacknowledged.append(offsets)
        elif self._unacknowledged:
            self._unacknowledged[-1].update(offsets)
        elif offsets:
            self._commit(offsets)
        return batch.messages

    def _take(self, record: Any, batch: ReceivedBatch, offsets: dict[int, int]) -> None:
        event, partition, offset = record.error(), record.partition(), record.offset()
        if event is not None and event.code() != KafkaError._PARTITION_EOF:
            raise _outage(event)
        expected = self._expected.get(partition)
        if expected is not None and offset > expected:
            self._report_missed(partition, expected, offset)
        if event is None:
            batch.add(_message(record, f"{partition}:{offset}"))
            offset += 1
            if self._unfinished is not None:
                self._unfinished.add(partition)
        elif self._unfinished:
            self._unfinished.discard(partition)
        # The end of a partition is committed too. Without an offset, nobody could tell later what was missed.
        if offset != expected:
            self._expected[partition] = offsets[partition] = offset

    def _report_missed(self, partition: int, expected: int, offset: int) -> None:
        """Compaction and transactions leave gaps too, but only retention moves the partition's beginning."""
        beginning, _ = self._consumer.get_watermark_offsets(TopicPartition(self.topic, partition), cached=True)
        if beginning > expected:
            logger.error(
                'The group "%s" missed %d records of the topic "%s", partition %d, from offset %d: Kafka deleted'
                " records before they were read. Have the sender replay them, and raise the topic's retention.",
                self._config["group.id"],
                offset - expected,
                self.topic,
                partition,
                expected,
            )

    def acknowledge(self) -> None:
        self._commit(self._unacknowledged.popleft())

    def _commit(self, offsets: dict[int, int]) -> None:
        try:
            # A commit that is lost only makes repeats, and close() waits for those that are under way.
            positions = [TopicPartition(self.topic, *each) for each in offsets.items()]
            self._consumer.commit(offsets=positions, asynchronous=True)
        except KafkaException as error:
            raise _outage(error.args[0]) from None

    def is_drained(self) -> bool:
        if self._unfinished is not None:
            return not self._unfinished
        overdue = time.monotonic() - self._unassigned_since - self._timeout
        if overdue > 0 and str(self._config.get("group.protocol")).lower() == "consumer":
            # This protocol says nothing to a member that gets no partition. An answer shows that the group works.
            self._committed([TopicPartition(self.topic, 0)])
            logger.warning('Other consumers of the group have all partitions of "%s".', self.topic)
            return True
        # A group waits out the session of a member that was killed.
        if overdue > int(self._config.get("session.timeout.ms", 45_000)) / 1000:
            raise TransportUnavailable(f'Kafka: the group did not share out the partitions of "{self.topic}" in time.')
        return False

    def _committed(self, partitions: list[TopicPartition]) -> dict[int, int]:
        try:
            found = self._consumer.committed(partitions, self._timeout) if partitions else []
        except KafkaException as error:
            raise _outage(error.args[0]) from None
        return {each.partition: each.offset for each in found if each.offset >= 0}

    def _connect(self) -> Any:
        if self._consumer is None:
            callbacks = {"logger": _client_logger, "error_cb": self._on_error, "on_commit": self._on_commit}
            self._consumer = Consumer(callbacks | self._config)
            # Without this, a cluster that is silent or lacks the topic would look like an empty topic.
            if error := self._consumer.list_topics(self.topic, self._timeout).topics[self.topic].error:
                raise _outage(error, self.topic)
            self._consumer.subscribe([self.topic], on_assign=self._on_assign, on_revoke=self._on_revoke)
            self._unassigned_since = time.monotonic()
        return self._consumer

    def _on_assign(self, consumer: object, partitions: list[TopicPartition]) -> None:
        self._unfinished = (self._unfinished or set()) | {each.partition for each in partitions}
        self._expected |= self._committed(partitions)

    def _on_revoke(self, consumer: object, partitions: Sequence[TopicPartition]) -> None:
        self._unfinished = (self._unfinished or set()) - {each.partition for each in partitions} or None
        self._unassigned_since = time.monotonic()

    def _on_error(self, error: KafkaError) -> None:
        if error.fatal() or error.code() in _UNREACHABLE:
            self._failure = _outage(error)

    def _on_commit(self, error: KafkaError | None, partitions: object) -> None:
        if error:
            logger.warning('Kafka took no offsets of "%s" (%s). Repeats will be skipped.', self.topic, error.name())

    def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            # While its broker is down, a consumer with a commit under way does not finish closing.
            closing = threading.Thread(target=consumer.close, name="kafka close", daemon=True)
            closing.start()
            closing.join(_CLOSE_SECONDS)
