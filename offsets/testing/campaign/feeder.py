"""Two transactional producers whose transactions overlap, and the list of what Kafka acknowledged."""

from __future__ import annotations

import random
from collections.abc import Callable

from confluent_kafka import KafkaException, Producer

from offsets.testing.kafka import LocalKafka
from offsets.testing.probes import record

_RECORDS_PER_TRANSACTION = 4000


class Feeder:
    def __init__(self, kafka: LocalKafka, topic: str, partitions: int, seed: int) -> None:
        self._topic, self._chance = topic, random.Random(seed)
        self.partitions = partitions
        # The partition of each id. Ids rise within a partition.
        self.committed: dict[int, int] = {}
        self.aborted: set[int] = set()
        # Committed records that are not JSON, and so must become dead letters.
        self.garbage: list[int] = []
        self._next = 0
        settings = {
            "transaction.timeout.ms": 300_000,
            "compression.type": "lz4",
            "topic.metadata.refresh.interval.ms": 1000,
        }
        self._producers = [kafka.producer({"transactional.id": f"{topic}-{each}", **settings}) for each in "ab"]
        for producer in self._producers:
            producer.list_topics(topic, 60)
            _persist(producer.init_transactions)

    def feed(self, count: int) -> None:
        """Commit at least `count` more records. A third of the transactions abort."""
        target = len(self.committed) + count
        while len(self.committed) < target:
            size = min(_RECORDS_PER_TRANSACTION, (target - len(self.committed)) // 2 + 100)
            for producer, sent in [(producer, self._send(producer, size)) for producer in self._producers]:
                if self._chance.random() >= 1 / 3 and _persist(producer.commit_transaction):
                    self.garbage.append(sent.popitem()[0])
                    self.committed |= sent
                else:
                    _persist(producer.abort_transaction)
                    self.aborted.update(sent)

    def _send(self, producer: Producer, size: int) -> dict[int, int]:
        known = len(producer.list_topics(self._topic, 60).topics[self._topic].partitions) or 1
        sent = {number: number % min(known, self.partitions) for number in range(self._next, self._next + size)}
        self._next += size
        producer.begin_transaction()
        try:
            for number, partition in sent.items():
                value = record(number) if number < self._next - 1 else b"%d is no JSON" % number
                producer.produce(self._topic, value, b"%d" % number, partition)
        except KafkaException:
            # The transaction has failed, and its commit will say so.
            return sent
        producer.flush()
        return sent


def _persist(call: Callable[[float], object]) -> bool:
    """Repeat until the outcome is known. False if the transaction must be aborted."""
    while True:
        try:
            call(30)
        except KafkaException as error:
            if error.args[0].txn_requires_abort():
                return False
            if not error.args[0].retriable():
                raise
        else:
            return True
