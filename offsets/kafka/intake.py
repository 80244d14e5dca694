"""Turns librdkafka's messages into rows, decodes their values ahead, here or in a sidecar, and keeps them in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
from confluent_kafka import Message

from offsets.arrays import runs
from offsets.engines import Values
from offsets.kafka.columns import HEADERS, RAW_RECORD, as_columns
from offsets.model import Partition
from offsets.sidecar import Columns, Decode, Sidecar

# Larger values cost more to hand over than to decode.
_LARGEST_SHARED_VALUE = 4000


@dataclass
class Pull:
    """What one call to librdkafka gave. It holds no record's `Message`: those are cheap only if freed at once."""

    # Errors, and ends of partitions. They take effect after the rows.
    notices: list[Message]
    rows: pa.RecordBatch = None
    # Where the rows of one partition start and stop.
    runs: list[tuple[Partition, int, int]] = field(default_factory=list)
    # Outlines count as whole records, since they may have to be read whole after all.
    nbytes: int = 0
    is_with_sidecar: bool = False

    def add_columns(self, columns: Columns) -> None:
        for name, column in columns.items():
            self.rows = self.rows.append_column(name, column)
        self.nbytes = max(self.nbytes, self.rows.get_total_buffer_size())


class Intake:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.schema = RAW_RECORD.append(HEADERS)
        # Makes more columns from the values as they arrive.
        self.decode: Decode | None = None
        self._waiting: deque[Pull] = deque()
        self._sidecar: Sidecar | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, messages: list[Message], one_topic: bool, may_outline: bool) -> None:
        pull = Pull([each for each in messages if each.error()])
        if records := [each for each in messages if not each.error()] if pull.notices else messages:
            self._convert(records, pull, one_topic, may_outline)
        self._waiting.append(pull)

    def take(self, at_least: int) -> Iterator[Pull]:
        """The oldest pulls, as far as they are decoded. It waits for `at_least`, and while too much is waiting."""
        while self._waiting:
            pull = self._waiting[0]
            if pull.is_with_sidecar and self._sidecar:
                is_full = sum(each.nbytes for each in self._waiting) > self._most_bytes
                if not (at_least > 0 or is_full or self._sidecar.has_answer()):
                    return
                pull.add_columns(self._sidecar.answer())
            at_least -= 1
            yield self._waiting.popleft()

    def start_sidecar(self) -> None:
        if self.decode and self._sidecar is None and pa.cpu_count() > 1:
            self._sidecar = Sidecar(self.decode)

    def clear(self) -> None:
        """Drop what is waiting, and end the sidecar."""
        self._waiting.clear()
        if self._sidecar:
            self._sidecar.close()
        self._sidecar = None

    def _convert(self, records: list[Message], pull: Pull, one_topic: bool, may_outline: bool) -> None:
        values: Values = [each.value() for each in records]
        all_present = all(values)
        pull.nbytes = sum(map(len, values if all_present else filter(None, values)))
        decode, decoded = self.decode, {}
        if decode and self._sidecar and pull.nbytes <= _LARGEST_SHARED_VALUE * len(values):
            pull.is_with_sidecar = self._sidecar.offer(decode, values)
        if decode and not pull.is_with_sidecar:
            decoded = decode(values)
        # If the sidecar then finds a bad value, or is lost, the engine reads the batch again, whole.
        outline = may_outline and all_present and bool(decoded or pull.is_with_sidecar)
        pull.rows = rows = as_columns(records, None if outline else values, self.schema, one_topic)
        pull.add_columns(decoded)
        partitions = rows["partition"].to_numpy()
        topics = [] if one_topic else [rows["topic"].dictionary_encode().indices.to_numpy()]
        pull.runs = [
            (Partition(str(records[first].topic()), int(partitions[first])), first, stop)
            for first, stop in runs(partitions, *topics)
        ]
