"""A topic and the rows that belong in it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from benchmarks.database import Contents, Database
from benchmarks.workloads import Workload
from offsets import OffsetsError
from offsets.testing.kafka import LocalKafka

_PRODUCER = {"compression.type": "lz4", "message.max.bytes": 2_000_000}
# Full record batches, as a busy producer leaves them.
_BULK = {"linger.ms": 100}


class Topic:
    def __init__(self, kafka: LocalKafka, database: Database, name: str, workload: Workload, count: int) -> None:
        self.name, self.workload, self.count = name, workload, count
        self.size = 0
        self._kafka, self._database = kafka, database

    def fill(self) -> None:
        """Send every record at once, as a backlog."""
        self.send(self.values())

    def values(self) -> Iterator[bytes]:
        for value in self._database.json_values(self.workload, self.count):
            self.size += len(value)
            yield value

    def send(self, values: Iterable[bytes]) -> None:
        self._produce(values, _BULK)

    def send_steadily(self, values: Sequence[bytes], rate: float) -> list[float]:
        """Send `rate` records a second. Returns when each was handed to the producer."""
        times: list[float] = []

        def paced() -> Iterator[bytes]:
            start = time.time()
            for number, value in enumerate(values):
                if (early := start + number / rate - time.time()) > 0:
                    time.sleep(early)
                times.append(time.time())
                yield value

        self._produce(paced(), {})
        return times

    def _produce(self, values: Iterable[bytes], settings: dict[str, int]) -> None:
        self._kafka.produce(self.name, values, range(self.workload.partitions), {**_PRODUCER, **settings})

    @cached_property
    def expected(self) -> Contents:
        return self._database.contents(self.workload, f"({self.workload.rows(self.count)})")

    def check_delivered(self) -> None:
        """Raises unless each table holds every record, once and unchanged."""
        for table in self.workload.tables:
            if (found := self._database.contents(self.workload, table)) != self.expected:
                raise OffsetsError(f"The table {table} holds {found}, but {self.expected} was produced.")
