"""Read a Kafka topic as a consumer group."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from operator import methodcaller
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from ...conf import values
from ...exceptions import TransportUnavailable
from ..options import option, timeout_option
from ..reader import TOMBSTONE, Reader, ReceivedBatch, as_text
from ..wire import Received
from .client import check_properties, client_logger, outage, read_config

logger = logging.getLogger("dirthara_messaging.transports.kafka")

_CLOSE_SECONDS = 2
_UNREACHABLE = (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION)
# The guarantees rest on these, so "config" may not change them. The first value is the one that is set.
_CONSUMER_NEEDS = {"enable.auto.commit": ("false",), "enable.partition.eof": ("true",)}
# For a name that is not UTF-8, headers() returns a broken list and sets an error as well. A call from C turns that
# into an exception. Python's own specialised call does not look, and the process crashes on the list.
_headers_of = methodcaller("headers")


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
        self._config = {"auto.offset.reset": "earliest"} | read_config(config, _CONSUMER_NEEDS)
        self._config["group.id"] = option("group", group or self._config.get("group.id"), values.text)
        check_properties(Consumer, self._config)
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
            raise outage(error.args[0]) from None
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
            raise outage(event)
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
            raise outage(error.args[0]) from None

    def is_drained(self) -> bool:
        if self._unfinished is not None:
            return not self._unfinished
        overdue = time.monotonic() - self._unassigned_since - self._timeout
        if overdue > 0 and str(self._config.get("group.protocol")).lower() == "consumer":
            # This protocol says nothing to a member that gets no partition. An answer shows that the group works.
            self._committed([TopicPartition(self.topic, 0)])
            logger.warning('Other consumers of the group have all partitions of "%s".', self.topic)
            return True
        # After a member is killed, the group waits until that member's session has timed out.
        if overdue > int(self._config.get("session.timeout.ms", 45_000)) / 1000:
            raise TransportUnavailable(f'Kafka: the group did not share out the partitions of "{self.topic}" in time.')
        return False

    def _committed(self, partitions: list[TopicPartition]) -> dict[int, int]:
        try:
            found = self._consumer.committed(partitions, self._timeout) if partitions else []
        except KafkaException as error:
            raise outage(error.args[0]) from None
        return {each.partition: each.offset for each in found if each.offset >= 0}

    def _connect(self) -> Any:
        if self._consumer is None:
            callbacks = {"logger": client_logger, "error_cb": self._on_error, "on_commit": self._on_commit}
            self._consumer = Consumer(callbacks | self._config)
            # Without this, a cluster that is silent or lacks the topic would look like an empty topic.
            if error := self._consumer.list_topics(self.topic, self._timeout).topics[self.topic].error:
                raise outage(error, self.topic)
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
            self._failure = outage(error)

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
