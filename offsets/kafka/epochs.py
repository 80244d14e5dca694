"""Finds logs that an unclean election has cut back, even if they have since grown past the cut."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from offsets.errors import UnavailableError
from offsets.kafka.clients import EXPLICIT_READS, create_client, translate
from offsets.kafka.settings import KafkaSettings
from offsets.model import Partition, Positions, listed

_TUNING = {"fetch.wait.max.ms": 5, "fetch.queue.backoff.ms": 5, "max.partition.fetch.bytes": 1 << 10}
_SECONDS = 15
_CUT = re.compile(r"truncation detected.*broker end offset is (\d+)")


def cuts(settings: KafkaSettings, reached: Positions, epochs: Positions) -> dict[Partition, int]:
    """Where each of `epochs` ends, if that is below what the job had `reached` under it."""
    found: dict[Partition, int] = {}
    if not reached:
        return found
    consumer = create_client(Consumer, settings, {**EXPLICIT_READS, **_TUNING, "isolation.level": "read_uncommitted"})
    try:
        consumer.assign([TopicPartition(*source, offset) for source, offset in reached.items()])
        # librdkafka has no call for this question. It asks it on a seek, once it knows the leader.
        for _ in _first_answers(consumer, settings, set(reached)):
            pass
        for source, offset in reached.items():
            consumer.seek(TopicPartition(*source, offset, leader_epoch=epochs[source]))
        for source, notice in _first_answers(consumer, settings, set(reached)):
            if cut := _CUT.search(notice):
                found[source] = int(cut[1])
    except KafkaException as error:
        raise translate(error.args[0], settings, "check the log after an election") from None
    finally:
        consumer.close()
    return found


def _first_answers(
    consumer: Consumer, settings: KafkaSettings, waiting: set[Partition]
) -> Iterator[tuple[Partition, str]]:
    deadline = time.monotonic() + _SECONDS
    while waiting:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"Kafka at {settings.brokers} sent nothing for {listed(waiting)}. Check the brokers."
            )
        message = consumer.poll(0.1)
        if message is None or (source := Partition(message.topic() or "", message.partition() or 0)) not in waiting:
            continue
        error = message.error()
        if error and error.code() != KafkaError._PARTITION_EOF and not _CUT.search(error.str()):
            raise KafkaException(error)
        waiting.remove(source)
        yield source, error.str() if error else ""
