"""Finds when the first unread records were written, with a few fetches for any number of jobs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable

from confluent_kafka import Consumer, KafkaError, TopicPartition

from offsets.kafka.clients import EXPLICIT_READS, create_client
from offsets.kafka.settings import KafkaSettings
from offsets.model import Coordinates, Partition

_TUNING = {"fetch.wait.max.ms": 5, "fetch.queue.backoff.ms": 5, "max.partition.fetch.bytes": 16 << 10}
_SECONDS = 2
# Offsets that lie this close are served by reading on. Beyond a few jumps the rest stay unknown.
_NEAR, _MOST_JUMPS = 5000, 3


def first_timestamps(settings: KafkaSettings, wanted: Iterable[Coordinates]) -> dict[Coordinates, int | None]:
    """In milliseconds; None where only markers and aborted records follow. What is not found in time is left out."""
    waiting: dict[Partition, list[int]] = defaultdict(list)
    for at in sorted(set(wanted), reverse=True):
        waiting[at.source].append(at.offset)
    found: dict[Coordinates, int | None] = {}
    if not waiting:
        return found
    consumer, deadline = create_client(Consumer, settings, EXPLICIT_READS | _TUNING), time.monotonic() + _SECONDS
    try:
        for _ in range(_MOST_JUMPS):
            reading = {source for source, offsets in waiting.items() if offsets}
            consumer.assign([TopicPartition(*source, waiting[source][-1]) for source in reading])
            while reading and time.monotonic() < deadline:
                message = consumer.poll(0.05)
                if (
                    message is None
                    or (source := Partition(message.topic() or "", message.partition() or 0)) not in reading
                ):
                    continue
                error, offsets, reached = message.error(), waiting[source], message.offset() or 0
                if error and error.code() != KafkaError._PARTITION_EOF:
                    offsets.clear()
                while offsets and offsets[-1] <= reached:
                    found[Coordinates(*source, offsets.pop())] = None if error else message.timestamp()[1]
                if error or not offsets or offsets[-1] > reached + _NEAR:
                    reading.remove(source)
                    consumer.incremental_unassign([TopicPartition(*source)])
    finally:
        consumer.close()
    return found
