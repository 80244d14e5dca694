"""Reads ranges into Arrow with librdkafka, and reads ahead while the last batch is written."""

from __future__ import annotations

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from offsets.collector import collector_paused
from offsets.errors import DataLossError, OffsetsError, UnavailableError
from offsets.kafka.clients import EXPLICIT_READS, create_client, translate
from offsets.kafka.intake import Intake, Pull
from offsets.kafka.settings import KafkaSettings
from offsets.model import Partition, Range, Ranges, listed

_TUNING = {
    "fetch.queue.backoff.ms": 5,
    # A new assignment waits for the fetch in flight.
    "fetch.wait.max.ms": 250,
    # Compressed bytes, each of which can take thirty in librdkafka's queue.
    "fetch.max.bytes": 2 << 20,
    "queued.max.messages.kbytes": 16 << 10,
    "queued.min.messages": 50_000,
    "check.crcs": True,
}
# Few enough for their objects to stay in the processor's cache.
_RECORDS_PER_PULL = 2000
_STALL_SECONDS = 30
# A smaller backlog is gone before a second process has paid for its start.
_BUDGETS_WORTH_A_SIDECAR = 4


class _Piece(NamedTuple):
    """Records of one partition, in order."""

    rows: pa.RecordBatch
    # An average, since asking Arrow for the size of each slice would cost more than reading it.
    bytes_per_row: int

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.bytes_per_row

    def split(self, end: int) -> tuple[_Piece, _Piece]:
        cut = int(np.searchsorted(self.rows["offset"].to_numpy(), end))
        return self._replace(rows=self.rows.slice(0, cut)), self._replace(rows=self.rows.slice(cut))


@dataclass
class _Cursor:
    """`pieces` holds every record in `[start, seen)` of one partition."""

    start: int
    seen: int
    pieces: deque[_Piece] = field(default_factory=deque)
    fetching: bool = False


class RangeReader:
    """Holds at most about twice `budget` bytes, unless one read is told to cover more.

    A read that may be shortened waits for half the budget. Between reads it fetches up to `most_ahead` bytes.
    With `sidecar`, a second process helps to decode a large backlog.
    """

    def __init__(self, settings: KafkaSettings, headers: bool, budget: int, most_ahead: int, sidecar: bool) -> None:
        self._settings, self._budget, self._most_ahead, self._may_use_sidecar = settings, budget, most_ahead, sidecar
        self._consumer: Consumer | None = None
        self._cursors: dict[Partition, _Cursor] = {}
        self._topics: set[str] = set()
        self._held = 0
        self.intake = Intake(budget // 4)
        # Whole records always have their headers, since a dead letter keeps them.
        self.shows_headers = headers
        # Whether records that were decoded ahead may be kept as outlines; None until a handler has shown it.
        self.outlines_do: bool | None = False if headers else None
        self._is_behind = False
        # The first batch is small, so that a job shows its first rows at once.
        self._enough = budget // 16
        self._background = ThreadPoolExecutor(1, "offsets-read-ahead")
        self._ahead: Future[None] | None = None
        self._wanted_back = threading.Event()

    def read(self, ranges: Ranges, may_shorten: bool) -> tuple[Ranges, pa.Table]:
        """The records of `ranges`; or, if allowed, of as much of each as fits the budget."""
        try:
            self._stop_reading_ahead()
            self._point_at(ranges)
            self._fill(ranges, may_shorten)
            covered = tuple(each._replace(end=min(each.end, self._cursors[each.source].seen)) for each in ranges)
            covered = tuple(each for each in covered if each.size)
            self._is_behind = may_shorten and covered != ranges
            if not self._is_behind:
                self._accept(at_least=len(self.intake))
                self.intake.clear()
        except BaseException:
            self.reset()
            raise
        pieces = [piece for each in covered for piece in self._take(each)]
        alike = [
            pa.Table.from_batches(run)
            for _, run in groupby((each.rows for each in pieces), lambda rows: rows.schema.names)
        ]
        records = pa.concat_tables(alike or [self.intake.schema.empty_table()], promote_options="default")
        if self._is_behind:
            share = sum(each.size for each in covered) / sum(each.size for each in ranges)
            backlog = sum(each.nbytes for each in pieces) / share
            if self._may_use_sidecar and backlog > _BUDGETS_WORTH_A_SIDECAR * self._budget:
                self.intake.start_sidecar()
            self._ahead = self._background.submit(self._read_ahead)
        return covered, records

    def reset(self) -> None:
        """Forget all that was fetched: the log may have been replaced."""
        self._wanted_back.set()
        if self._ahead:
            self._ahead.exception()
        self.intake.clear()
        if self._consumer:
            self._consumer.close()
        self._consumer, self._ahead, self._cursors, self._topics, self._held = None, None, {}, set(), 0

    def close(self) -> None:
        self.reset()
        self._background.shutdown()

    @property
    def _client(self) -> Consumer:
        if self._consumer is None:
            self._consumer = create_client(Consumer, self._settings, {**_TUNING, **EXPLICIT_READS})
        return self._consumer

    def _read_ahead(self) -> None:
        while self._held < self._most_ahead and not self._wanted_back.is_set():
            self._pull()

    def _stop_reading_ahead(self) -> None:
        self._wanted_back.set()
        if self._ahead:
            self._ahead.result()
        self._ahead = None
        self._wanted_back.clear()

    def _point_at(self, ranges: Ranges) -> None:
        known = [each for each in ranges if each.source in self._cursors]
        self._drop([each.source for each in known if self._cursors[each.source].start != each.start])
        resumed = []
        for each in ranges:
            cursor = self._cursors.setdefault(each.source, _Cursor(each.start, each.start))
            if not cursor.fetching and cursor.seen < each.end:
                cursor.fetching = True
                resumed.append(TopicPartition(*each.source, cursor.seen))
                self._topics.add(each.topic)
        if resumed:
            self._client.incremental_assign(resumed)

    def _fill(self, ranges: Ranges, may_shorten: bool) -> None:
        ends = {each.source: each.end for each in ranges}
        deadline, scanned = time.monotonic() + _STALL_SECONDS, None
        while waiting := [source for source, end in ends.items() if self._cursors[source].seen < end]:
            if self._held >= (self._enough if may_shorten else self._budget):
                wanted = sum(self._bytes_before(source, end) for source, end in ends.items())
                if may_shorten and wanted >= self._enough:
                    self._enough = self._budget // 2
                    return
                if self._held - wanted >= self._budget // 2:
                    self._shed_surplus(ends)
            if self._pull():
                deadline = time.monotonic() + _STALL_SECONDS
            elif time.monotonic() > deadline:
                # A long aborted transaction yields nothing while it is scanned.
                before = scanned
                scanned = [each.offset for each in self._client.position([TopicPartition(*at) for at in waiting])]
                if scanned == before:
                    raise UnavailableError(
                        f"Kafka at {self._settings.brokers} sent nothing for {listed(waiting)}. Check the brokers."
                    )
                deadline = time.monotonic() + _STALL_SECONDS / 10

    def _shed_surplus(self, ends: dict[Partition, int]) -> None:
        """Stop fetching, and let go of, what lies past the ranges; it would crowd out what they need."""
        self._drop([source for source in self._cursors if source not in ends])
        done = [source for source, end in ends.items() if self._cursors[source].seen >= end]
        self._unassign(done)
        for source in done:
            cursor = self._cursors[source]
            kept = self._cut(cursor, ends[source])
            self._held -= sum(piece.nbytes for piece in cursor.pieces)
            cursor.pieces, cursor.seen = deque(kept), ends[source]

    def _drop(self, sources: list[Partition]) -> None:
        self._unassign(sources)
        for source in sources:
            self._held -= sum(piece.nbytes for piece in self._cursors.pop(source).pieces)

    def _unassign(self, sources: list[Partition]) -> None:
        if fetching := [source for source in sources if self._cursors[source].fetching]:
            self._accept(at_least=len(self.intake))
            self._client.incremental_unassign([TopicPartition(*source) for source in fetching])
        for source in fetching:
            self._cursors[source].fetching = False

    def _bytes_before(self, source: Partition, end: int) -> int:
        cursor = self._cursors[source]
        pieces = cursor.pieces if cursor.seen <= end else (piece.split(end)[0] for piece in cursor.pieces)
        return sum(piece.nbytes for piece in pieces)

    def _take(self, span: Range) -> list[_Piece]:
        cursor = self._cursors[span.source]
        taken = self._cut(cursor, span.end)
        cursor.start = span.end
        self._held -= sum(piece.nbytes for piece in taken)
        return taken

    def _cut(self, cursor: _Cursor, end: int) -> list[_Piece]:
        """Remove the records below `end` from the cursor, and return them."""
        taken = []
        while cursor.pieces:
            piece = cursor.pieces.popleft()
            head, rest = (piece, None) if cursor.seen <= end else piece.split(end)
            taken.append(head)
            if rest and len(rest.rows):
                cursor.pieces.appendleft(rest)
                break
        return taken

    # Scanning the messages would cost more than fetching them.
    @collector_paused()
    def _pull(self) -> bool:
        # With no timeout, a pull is bounded by librdkafka's queue however large the records are.
        messages = self._client.consume(_RECORDS_PER_PULL, 0)
        if not messages and not self.intake and not (messages := self._client.consume(1, 0.05)):
            return False
        if messages:
            self.intake.add(messages, len(self._topics) == 1, may_outline=bool(self.outlines_do and self._is_behind))
        self._accept(at_least=0 if messages else 1)
        return True

    def _accept(self, at_least: int) -> None:
        for pull in self.intake.take(at_least):
            if pull.runs:
                self._store(pull)
            for notice in pull.notices:
                self._heed(notice)

    def _store(self, pull: Pull) -> None:
        offsets, bytes_per_row = pull.rows["offset"].to_numpy(), pull.nbytes // len(pull.rows)
        for source, first, stop in pull.runs:
            cursor, piece = self._cursors[source], _Piece(pull.rows.slice(first, stop - first), bytes_per_row)
            if offsets[first] < cursor.seen or np.any(offsets[first + 1 : stop] <= offsets[first : stop - 1]):
                raise UnavailableError(f"Kafka sent records of {source} out of order. Check the brokers.")
            cursor.pieces.append(piece)
            cursor.seen = int(offsets[stop - 1]) + 1
            self._held += piece.nbytes

    def _heed(self, notice: Message) -> None:
        error = notice.error()
        assert error is not None
        source = Partition(notice.topic() or "", notice.partition() or 0)
        if error.code() == KafkaError._PARTITION_EOF:
            # This is how a range that ends in markers, aborted or compacted records is known to be whole.
            cursor = self._cursors[source]
            cursor.seen = max(cursor.seen, notice.offset() or 0)
        elif "truncation" in error.str():
            raise DataLossError(f"The log of {source} was truncated ({error.str()}). Reset the job to go on.")
        elif error.code() in (KafkaError._BAD_MSG, KafkaError._BAD_COMPRESSION, KafkaError._NOT_IMPLEMENTED):
            raise OffsetsError(f"Kafka sent unreadable data for {source} ({error.str()}). Check the broker's disk.")
        elif error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
            raise translate(error, self._settings, f"read {source}")
