"""The values that all parts share. A position is always the next offset to read."""

from __future__ import annotations

import hashlib
import json
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec

HEARTBEAT_SECONDS = 1
# A run that has given no heartbeat for this long counts as crashed.
SILENCE_SECONDS = 10
# The replay of a job's dead letters is a job too, with this added to its name.
REPLAY_SUFFIX = ".dead-letters"


class Partition(NamedTuple):
    topic: str
    partition: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.partition}"


class Range(NamedTuple):
    """The offsets `[start, end)` of one partition. It may hold fewer records than offsets, or none."""

    topic: str
    partition: int
    start: int
    end: int

    @property
    def source(self) -> Partition:
        return Partition(self.topic, self.partition)

    @property
    def size(self) -> int:
        return self.end - self.start

    def __str__(self) -> str:
        return f"{self.topic}:{self.partition} [{self.start}, {self.end})"


class Coordinates(NamedTuple):
    """Where one record is."""

    topic: str
    partition: int
    offset: int

    @property
    def source(self) -> Partition:
        return Partition(self.topic, self.partition)

    def __str__(self) -> str:
        return f"{self.topic}:{self.partition}:{self.offset}"


class LogSpan(NamedTuple):
    """What became of the offsets `[start, end)` that a job had read in its batches up to `after_batch`.

    "reread": the job read them again. While `end` is None it is still doing so, from `start` onward.
    "lost": the log no longer has those records, and the offsets from `start` onward may mean others.
    """

    kind: Literal["reread", "lost"]
    topic: str
    partition: int
    start: int
    end: int | None
    after_batch: int

    @property
    def source(self) -> Partition:
        return Partition(self.topic, self.partition)


Positions = Mapping[Partition, int]
Ranges = tuple[Range, ...]
NestedOffsets = Mapping[str, Mapping[int, int]]
# Ascending and disjoint, each `[start, end)`.
Intervals = tuple[tuple[int, int], ...]


class LetterUpgrade(NamedTuple):
    """What was derived, once, for the dead letters that have no `source_batch`."""

    # None of them was read in a later batch.
    last_batch: int = 0
    # The POSIX time and the `after_batch` of each move of the job until then.
    moves: tuple[tuple[float, int], ...] = ()
    # The numbers of those that duplicate another letter.
    duplicates: Intervals = ()


def new_token() -> str:
    return secrets.token_hex(8)


def flatten(offsets: NestedOffsets) -> dict[Partition, int]:
    return {
        Partition(topic, int(number)): offset
        for topic, partitions in offsets.items()
        for number, offset in partitions.items()
    }


def nest(positions: Positions) -> dict[str, dict[int, int]]:
    nested: dict[str, dict[int, int]] = {}
    for (topic, number), offset in sorted(positions.items()):
        nested.setdefault(topic, {})[number] = offset
    return nested


def starts_of(ranges: Iterable[Range]) -> dict[Partition, int]:
    return {each.source: each.start for each in ranges}


def ends_of(ranges: Iterable[Range]) -> dict[Partition, int]:
    return {each.source: each.end for each in ranges}


def size_of(ranges: Iterable[Range]) -> int:
    return sum(each.size for each in ranges)


def contains_record(ranges: Iterable[Range], record: Coordinates) -> bool:
    return any(span.source == record.source and span.start <= record.offset < span.end for span in ranges)


def is_in_intervals(number: int, intervals: Intervals) -> bool:
    index = bisect_right(intervals, number, key=lambda interval: interval[0])
    return index > 0 and number < intervals[index - 1][1]


def digest_of(ranges: Iterable[Range]) -> str:
    return hashlib.sha256(json.dumps(sorted(ranges)).encode()).hexdigest()[:15]


def as_ranges(stored: Iterable[Sequence[Any]]) -> Ranges:
    return tuple(Range(*each) for each in stored)


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


@dataclass(frozen=True)
class Plan:
    """A numbered set of ranges. Once stored it never changes."""

    job: str
    generation: str
    number: int
    ranges: Ranges
    # Under Structured Streaming: query id, batch id and digest.
    mark: str | None = None

    @cached_property
    def digest(self) -> str:
        return digest_of(self.ranges)

    @property
    def id(self) -> str:
        return f"{self.job}-{self.generation}-{self.number}-{self.digest}"


@dataclass(frozen=True)
class Log:
    """What the cluster held at one moment."""

    cluster_id: str
    topic_ids: Mapping[str, str | None]
    starts: Positions
    # Last stable offsets, so that no range reaches into an open transaction.
    ends: Positions
    # The leader epoch under which each end was seen, where the broker tells.
    epochs: Positions = field(default_factory=dict)


@dataclass(frozen=True)
class LedgerRow:
    number: int
    generation: str
    run: int
    ranges: Ranges
    records: int | None
    planned_at: datetime
    completed_at: datetime | None
    # Offsets that were left to read after this batch, when it was planned.
    lag: int | None = None
    # The tables, topics and paths that it wrote.
    outputs: Sequence[str] = ()


@dataclass(frozen=True)
class Event:
    """Something in a job's history that is not a batch. It may set `positions`."""

    kind: str
    message: str
    positions: Positions = field(default_factory=dict)
    # Filled in by the store.
    after_batch: int = 0
    at: datetime | None = None


@dataclass(frozen=True)
class Origin:
    """What a job remembers of the log that its positions belong to. It never holds a secret."""

    brokers: str = ""
    cluster_id: str | None = None
    topic_ids: Mapping[str, str | None] = field(default_factory=dict)
    # The topics being read now; a topic that was dropped from the job keeps its positions.
    topics: tuple[str, ...] = ()
    # Of a Structured Streaming job.
    checkpoint: str | None = None
    # Records that an operator has set aside.
    skips: tuple[Coordinates, ...] = ()
    # The furthest positions that the job had reached before it was moved back.
    rewound_from: tuple[Coordinates, ...] = ()
    # By "topic:partition". No record that the job has read or planned is of a later leader epoch.
    epochs: Mapping[str, int] = field(default_factory=dict)
    # Oldest first. They decide which dead letters are superseded.
    spans: tuple[LogSpan, ...] = ()
    # Of a replay: the numbers of the letters that its batches left out.
    omitted_letters: Intervals = ()
    # None for a job from schema 0001 or format 1, until `upgrade_origin` has run.
    letter_upgrade: LetterUpgrade | None = field(default_factory=LetterUpgrade)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Origin:
        return msgspec.convert({"letter_upgrade": None, **stored}, cls)

    def record_moves(self, before: Positions, after: Positions, lost_from: Positions, last_batch: int) -> Origin:
        """The origin once the job has moved from `before` to `after` without reading. See `Change.lost_from`."""
        sources = {source for source in before if before[source] != after[source] or source in lost_from}
        if not sources:
            return self
        spans, rereading = [], {source for source in sources if after[source] < before[source]}
        for span in self.spans:
            if span.kind == "reread" and span.end is None and span.source in sources:
                rereading.add(span.source)
                spans += [span._replace(end=before[span.source])] if span.start < before[span.source] else []
            else:
                spans.append(span)
        spans += [LogSpan("lost", *source, start, None, last_batch) for source, start in sorted(lost_from.items())]
        spans += [LogSpan("reread", *source, after[source], None, last_batch) for source in sorted(rereading)]

        furthest = {record.source: record.offset for record in self.rewound_from}
        for source in sources:
            reached = max(before[source], furthest.get(source, 0))
            furthest[source] = min(reached, lost_from.get(source, reached))
        return replace(
            self,
            spans=tuple(spans),
            rewound_from=tuple(
                Coordinates(*source, offset) for source, offset in furthest.items() if offset > after.get(source, 0)
            ),
            skips=tuple(
                skip for skip in self.skips if skip.source not in lost_from or skip.offset < lost_from[skip.source]
            ),
        )


@dataclass(frozen=True)
class Change:
    """An update to a job between batches."""

    origin: Origin
    events: tuple[Event, ...] = ()
    # A new generation also discards the unfinished plan.
    generation: str | None = None
    # By partition, the first offset whose record the log has lost through deletion, recreation or truncation.
    lost_from: Positions = field(default_factory=dict)
    # Replaces the `mark` of the unfinished plan.
    pending_mark: str | None = None
    # Appended to the job's dead letters.
    dead_letters: Sequence[DeadLetter] = ()


@dataclass(frozen=True)
class JobState:
    job: str
    generation: str
    origin: Origin = Origin()
    positions: Positions = field(default_factory=dict)
    last_batch: int = 0
    pending: Plan | None = None
    last_mark: str | None = None
    # Whether `pending` had begun to publish when this state was read from the store.
    is_publishing: bool = False

    @property
    def is_replay(self) -> bool:
        """The name does not suffice: a store may hold an ordinary job from before `REPLAY_SUFFIX` was reserved."""
        reads_letters = all(f".{source.topic}".endswith(REPLAY_SUFFIX) for source in self.positions)
        return self.job.endswith(REPLAY_SUFFIX) and self.origin.cluster_id is None and reads_letters

    def get_origin_without_stale_epochs(self, targets: Positions) -> Origin:
        """For a move to `targets`. An offset ahead of the position may belong to a later leader epoch."""
        ahead = {str(source) for source, offset in targets.items() if offset > self.positions.get(source, 0)}
        return replace(
            self.origin, epochs={name: epoch for name, epoch in self.origin.epochs.items() if name not in ahead}
        )

    def next_plan(self, ranges: Ranges) -> Plan:
        return Plan(self.job, self.generation, self.last_batch + 1, ranges)

    def completed(self, plan: Plan) -> JobState:
        positions = {**self.positions, **ends_of(plan.ranges)}
        return replace(
            self, positions=positions, last_batch=plan.number, pending=None, last_mark=plan.mark, is_publishing=False
        )

    def changed(self, change: Change) -> JobState:
        positions = dict(self.positions)
        for event in change.events:
            positions.update(event.positions)
        origin = change.origin.record_moves(self.positions, positions, change.lost_from, self.last_batch)
        pending = self.pending and replace(self.pending, mark=change.pending_mark or self.pending.mark)
        state = replace(self, origin=origin, positions=positions, pending=pending)
        if change.generation:
            return replace(state, generation=change.generation, pending=None, is_publishing=False)
        return state


@dataclass(frozen=True)
class RunRecord:
    """One launch of a job. `clean` and `reason` tell how it ended."""

    number: int
    # Host, process id, and under Spark the application id and attempt.
    driver: Mapping[str, Any]
    started_at: datetime
    ended_at: datetime | None
    clean: bool
    reason: str


@dataclass(frozen=True)
class RunResult:
    reason: str
    batches: int
    records: int


@dataclass(frozen=True)
class DeadLetter:
    """A record that was set aside. It has no coordinates if the frame no longer told them."""

    reason: str
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    key: bytes | None = None
    value: bytes | None = None
    timestamp: int | None = None
    timestampType: int | None = None
    headers: list[tuple[str, bytes | None]] | None = None
    # Filled in by the store.
    number: int = 0
    batch: int = 0
    at: datetime | None = None
    # The job's batch that read the record from Kafka; a replay preserves it. None before schema 0002 and format 2.
    source_batch: int | None = None
    # The ranges of the log that the letter derives from, where its coordinates may not tell.
    source_ranges: Ranges | None = None

    @property
    def coordinates(self) -> Coordinates | None:
        if self.topic is None or self.partition is None or self.offset is None:
            return None
        return Coordinates(self.topic, self.partition, self.offset)


@dataclass(frozen=True)
class Outcome:
    """What commits with a batch's positions."""

    records: int
    lag: int | None = None
    events: Sequence[Event] = ()
    outputs: Sequence[str] = ()
    dead_letters: Sequence[DeadLetter] = ()
    # Kafka output that joins a group store's transaction.
    messages: Any = None


@dataclass(frozen=True)
class Board:
    """What a run and its operators tell each other, outside any transaction."""

    heartbeat_at: datetime | None = None
    # "running", "paused" or "stopping", by the run's own account.
    phase: str | None = None
    stop_request: str | None = None
    paused: bool | None = None
    # The publishing mark of schema 0001 and format 1: a batch number. `Lease.load` converts it.
    publishing: int | None = None
    # The health that `show --alert` last told of.
    alerted: str | None = None


@dataclass(frozen=True)
class JobStatus:
    """A job as an onlooker sees it."""

    state: JobState
    run: RunRecord | None
    board: Board
    # By the store's clock, like the times that it is compared with.
    seen_at: datetime

    @property
    def alive(self) -> bool:
        if self.run is None or self.run.ended_at:
            return False
        last_sign = max(self.run.started_at, self.board.heartbeat_at or self.run.started_at)
        return (self.seen_at - last_sign).total_seconds() < SILENCE_SECONDS

    @property
    def phase(self) -> str:
        if self.alive:
            return "stopping" if self.board.stop_request else self.board.phase or "running"
        return "stopped" if self.run is None or self.run.clean else "crashed"


class Step(NamedTuple):
    """As much of a ledger row as it takes to verify it."""

    number: int
    ranges: Ranges
    completed_at: object


Row = TypeVar("Row", bound=LedgerRow | Step, covariant=True)


@dataclass(frozen=True)
class History(Generic[Row]):
    """One consistent view of a job's past, oldest first."""

    batches: Iterable[Row]
    events: Sequence[Event]
    runs: Sequence[RunRecord]
    positions: Positions
    # Batches up to this number were removed for their age.
    pruned_through: int = 0
