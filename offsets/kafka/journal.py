"""Reads the small topics in which offsets keeps its own records."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from offsets.errors import UnavailableError
from offsets.kafka.clients import EXPLICIT_READS, create_client, translate
from offsets.kafka.cluster import Cluster
from offsets.model import Partition

# Small segments keep the part that is not yet compacted short.
COMPACTED = {"cleanup.policy": "compact", "segment.bytes": str(1 << 20), "min.cleanable.dirty.ratio": "0.1"}
_TUNING = {"fetch.wait.max.ms": 100, "fetch.queue.backoff.ms": 5, "auto.offset.reset": "earliest"}
_STALL_SECONDS = 15


class Journal:
    """One partition, read from where the last read ended. For one thread at a time."""

    def __init__(self, cluster: Cluster, topic: str, partition: int, start: int = 0) -> None:
        self._cluster, self._source, self._next = cluster, Partition(topic, partition), start
        self._consumer: Consumer | None = None
        self._ahead: Message | None = None
        self._values: dict[str, Any] = {}

    def read(self, settled: bool) -> dict[str, Any]:
        """The last JSON value of each key. `settled` waits for the transactions that are open now."""
        latest = {message.key(): message.value() for message in self.messages(self.end(settled))}
        self._values |= {key.decode(): value and json.loads(value) for key, value in latest.items() if key}
        return self._values

    def end(self, settled: bool) -> int:
        return self._cluster.ends([self._source], stable=not settled)[self._source]

    def messages(self, end: int) -> Iterator[Message]:
        deadline, start = time.monotonic() + _STALL_SECONDS, self._next
        try:
            while self._next < end:
                message, self._ahead = self._ahead or self._client.poll(0.002), None
                if message is None:
                    # The position passes a transaction's marker at once; the notice of the end waits for a fetch.
                    [reached] = self._client.position([TopicPartition(*self._source)])
                    self._next = max(self._next, reached.offset)
                    if time.monotonic() > deadline:
                        raise UnavailableError(f"Cannot read {self._source} to its end. Check the brokers.")
                    continue
                deadline, error, offset = time.monotonic() + _STALL_SECONDS, message.error(), message.offset() or 0
                if error and error.code() == KafkaError._PARTITION_EOF:
                    self._next = max(self._next, offset)
                elif error and error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
                    raise translate(error, self._cluster.settings, f"read {self._source}")
                elif not error and offset >= end:
                    self._ahead, self._next = message, end
                elif not error:
                    self._next = offset + 1
                    yield message
        except BaseException:
            self.close()
            self._next = start
            raise

    @property
    def _client(self) -> Consumer:
        if self._consumer is None:
            self._consumer = create_client(Consumer, self._cluster.settings, EXPLICIT_READS | _TUNING)
            first = self._cluster.starts([self._source])[self._source]
            self._consumer.assign([TopicPartition(*self._source, max(first, self._next))])
        return self._consumer

    def close(self) -> None:
        if self._consumer:
            self._consumer.close()
        self._consumer = self._ahead = None

    def __enter__(self) -> Journal:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
