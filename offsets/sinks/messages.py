"""Sends the Kafka output of a batch, and finds the message that Kafka refuses."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import KafkaError, KafkaException

from offsets.arrays import Indices
from offsets.errors import BatchError, ConfigError, OffsetsError
from offsets.kafka.cluster import Cluster
from offsets.kafka.producer import Transactor
from offsets.model import listed
from offsets.sifting import Refused, sift
from offsets.sinks.frames import refused_row

# The default of message.max.bytes. librdkafka fills a request's batch up to this, and cannot split a refused one.
_BATCH_BYTES = 1_000_000
# Upper bounds of the framing of a record that is alone in its batch, and of a header.
_BYTES_PER_RECORD, _BYTES_PER_HEADER = 100, 10
# For clock skew, and the time between the trial of a message and its transaction.
_TIMESTAMP_MARGIN_MS = 60_000
_TOPIC_SETTINGS = (
    "max.message.bytes",
    "cleanup.policy",
    "message.timestamp.type",
    *(f"message.timestamp.{bound}.max.ms" for bound in ("before", "after", "difference")),
)
_SIZE_ERRORS = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_SEQUENCE_ERRORS = (KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER, KafkaError.UNKNOWN_PRODUCER_ID)
_REFUSALS = (
    *_SIZE_ERRORS,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
)


class Messages:
    """Frames from `as_messages`, checked against the metadata of their topics."""

    def __init__(self, cluster: Cluster, parts: Sequence[pa.Table]) -> None:
        self._cluster, self._parts = cluster, parts
        names = {name for part in parts for name in part["topic"].unique().to_pylist()}
        self._topics = cluster.describe_for_writing(names)
        if unknown := sorted(names - self._topics.keys()):
            raise ConfigError(f"Kafka at {cluster.settings.brokers} has no topic {listed(unknown)}. Create it first.")
        self._settings = cluster.topic_settings(names, *_TOPIC_SETTINGS)
        limits = (int(settings.get("max.message.bytes", _BATCH_BYTES)) for settings in self._settings.values())
        self._batch_bytes = min([_BATCH_BYTES, *limits])
        for part in parts:
            self._check_partitions(part)

    def _check_partitions(self, rows: pa.Table) -> None:
        if "partition" not in rows.column_names:
            return
        for topic in rows["topic"].unique().to_pylist():
            count, partition = self._topics[topic].partition_count, rows["partition"]
            is_unknown = pc.or_(pc.less(partition, 0), pc.greater_equal(partition, count))
            if (row := pc.index(pc.and_(is_unknown, pc.equal(rows["topic"], topic)), True).as_py()) >= 0:
                reason = f"names a partition that the topic {topic} lacks; it has partitions 0 to {count - 1}"
                raise refused_row(rows, row, reason)

    def send(self, transactor: Transactor) -> None:
        """Into the open transaction. If Kafka refuses a message, the transaction is aborted."""
        try:
            self._send_frames(transactor, self._parts)
        except KafkaException as error:
            if (refusal := error.args[0]).code() not in _REFUSALS:
                raise
            transactor.settle()
            self.verify(transactor)
            for part in self._parts:
                self._send_trials(transactor, part, np.arange(len(part)))
            raise BatchError(
                f"Kafka refused the batch's output, though none of its messages alone: {refusal.name()}. No position "
                "moved. Set the client's batch.size below the topic's max.message.bytes."
            ) from None

    def verify(self, transactor: Transactor) -> None:
        """Raise for a message that Kafka refuses. Only those that topic metadata puts in doubt are sent."""
        for part in self._parts:
            for indices in self._find_doubtful_rows(part, transactor):
                self._send_trials(transactor, part, indices)

    def _find_doubtful_rows(self, part: pa.Table, transactor: Transactor) -> Iterator[Indices]:
        for topic in part["topic"].unique().to_pylist():
            is_of_topic = np.asarray(pc.equal(part["topic"], topic))
            rows = part if is_of_topic.all() else part.filter(is_of_topic)
            settings, sizes = self._settings.get(topic, {}), _estimate_sizes(rows)
            # A topic's limit applies after compression, so only the broker can tell.
            is_doubtful = sizes > min(
                int(settings.get("max.message.bytes", _BATCH_BYTES)), transactor.max_message_bytes
            )
            is_doubtful[0] |= not self._topics[topic].is_writable
            is_doubtful[sizes.argmax()] |= not settings
            if "compact" in settings.get("cleanup.policy", "compact"):
                has_no_key = np.asarray(rows["key"].is_null()) if "key" in rows.column_names else np.ones(1, bool)
                is_doubtful[has_no_key.argmax()] |= has_no_key.any()
            is_doubtful[_find_doubtful_timestamps(rows, settings)] = True
            if is_doubtful.any():
                yield np.flatnonzero(is_of_topic)[is_doubtful]

    def _send_trials(self, transactor: Transactor, part: pa.Table, indices: Indices) -> None:
        """Bisect `indices` in transactions that are aborted, and raise for the first message that is refused alone."""
        refusals: list[KafkaError] = []

        def send_trial(start: int, stop: int) -> None:
            if refusal := self._find_refusal(transactor, part.take(indices[start:stop])):
                refusals.append(refusal)
                raise Refused(refusal.name())

        for index, _ in sift(send_trial, 0, len(indices)):
            raise self._explain_refusal(part, int(indices[index]), refusals[-1])

    def _find_refusal(self, transactor: Transactor, rows: pa.Table, may_repeat: bool = True) -> KafkaError | None:
        with transactor.open_trial_transaction():
            try:
                self._send_frames(transactor, [rows])
                return None
            except KafkaException as error:
                failure: KafkaError = error.args[0]
                if failure.code() in _REFUSALS:
                    return failure
                # An earlier refusal leaves a gap in the sequence numbers, which only this error makes librdkafka reset.
                if not (may_repeat and failure.code() in _SEQUENCE_ERRORS):
                    raise
        return self._find_refusal(transactor, rows, may_repeat=False)

    def _explain_refusal(self, rows: pa.Table, row: int, error: KafkaError) -> OffsetsError:
        """The broker's own text may quote the message, so only the error code is used."""
        message = rows[row : row + 1]
        topic = message["topic"][0].as_py()
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return ConfigError(
                f"Kafka at {self._cluster.settings.brokers} denied the right to write to the topic {topic}. "
                "Grant the missing ACL to this user."
            )
        if error.code() in _SIZE_ERRORS:
            reason = (
                f"makes a message of {_measure_payloads(message)[0]} bytes, too large for the topic {topic} or for the "
                "client (raise the topic's max.message.bytes and the client's message.max.bytes)"
            )
        elif error.code() == KafkaError.INVALID_TIMESTAMP:
            reason = f"has a timestamp outside message.timestamp.before.max.ms or after.max.ms of the topic {topic}"
        elif "key" not in rows.column_names or message["key"].null_count:
            reason = f"is refused by the topic {topic} ({error.name()}); it has no key, which a compacted topic needs"
        else:
            reason = f"is refused by the topic {topic} ({error.name()})"
        return refused_row(rows, row, reason)

    def _send_frames(self, transactor: Transactor, parts: Sequence[pa.Table]) -> None:
        try:
            for part in parts:
                for rows in filter(len, part.to_batches(10_000)):
                    self._send_rows(transactor, rows)
        except KafkaException as error:
            # After a failed delivery, produce() tells only that the transaction cannot go on.
            if error.args[0].code() == KafkaError._STATE:
                transactor.flush()
            raise
        transactor.flush()

    def _send_rows(self, transactor: Transactor, rows: pa.RecordBatch) -> None:
        def get_column(name: str, default: Any) -> Any:
            if name not in rows.schema.names or rows[name].null_count == len(rows):
                return repeat(default)
            return (rows[name] if default is None else rows[name].fill_null(default)).to_numpy(False).tolist()

        headers: Any = repeat(None)
        if "headers" in rows.schema.names and rows["headers"].null_count < len(rows):
            headers = (pairs and [tuple(pair.values()) for pair in pairs] for pairs in rows["headers"].to_pylist())
        defaults = {"topic": None, "value": None, "key": None, "partition": -1, "timestamp": 0}
        sizes = _estimate_sizes(rows).tolist() if self._batch_bytes < _BATCH_BYTES else repeat(0)
        columns = (*(get_column(*item) for item in defaults.items()), headers, sizes)
        # What the previous call left in the queue would share a request with these rows.
        produce, unsent_bytes = transactor.producer.produce, self._batch_bytes
        for topic, value, key, partition, timestamp, header_list, size in zip(*columns, strict=False):
            if size and (unsent_bytes := unsent_bytes + size) > self._batch_bytes:
                transactor.flush()
                unsent_bytes = size
            try:
                produce(topic, value, key, partition, None, None, timestamp, header_list)
            except BufferError:
                transactor.send(topic, value, key, partition, None, None, timestamp, header_list)


def _measure_lengths(values: Any) -> Any:
    return np.asarray(pc.binary_length(values).fill_null(0), np.int64)


def _measure_payloads(rows: pa.Table | pa.RecordBatch, bytes_per_header: int = 0) -> Any:
    """The bytes of the key, value and headers of each row."""
    sizes: Any = sum(_measure_lengths(rows[name]) for name in ("key", "value") if name in rows.schema.names)
    if "headers" in rows.schema.names:
        header_sizes = sum(map(_measure_lengths, pc.list_flatten(rows["headers"]).flatten())) + bytes_per_header
        counts = np.asarray(pc.list_value_length(rows["headers"]).fill_null(0))
        np.add.at(sizes, np.repeat(np.arange(len(rows)), counts), header_sizes)
    return sizes


def _estimate_sizes(rows: pa.Table | pa.RecordBatch) -> Any:
    return _measure_payloads(rows, _BYTES_PER_HEADER) + _BYTES_PER_RECORD


def _find_doubtful_timestamps(rows: pa.Table, settings: dict[str, str]) -> list[int]:
    """The rows with the earliest and latest timestamp, unless those are well within the topic's bounds."""
    if "timestamp" not in rows.column_names or rows["timestamp"].null_count == len(rows):
        return []
    if settings.get("message.timestamp.type") == "LogAppendTime":
        return []
    now_ms, extremes, indices = time.time() * 1000, pc.min_max(rows["timestamp"]).as_py(), []
    for bound, timestamp, sign in (("before", extremes["min"], -1), ("after", extremes["max"], 1)):
        names = (f"message.timestamp.{name}.max.ms" for name in (bound, "difference"))
        limit_ms = min((int(settings[name]) for name in names if name in settings), default=0)
        if sign * (timestamp - now_ms) > limit_ms - _TIMESTAMP_MARGIN_MS:
            indices.append(pc.index(rows["timestamp"], timestamp).as_py())
    return indices
