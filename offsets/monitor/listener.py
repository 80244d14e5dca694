"""The base of all listeners, and the events that they get. Durations are in seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from offsets.kafka.settings import KafkaSettings
from offsets.model import Positions, Ranges


@dataclass(frozen=True)
class JobInfo:
    job: str
    host: str
    launched_at: datetime
    interval: float
    kafka: KafkaSettings = field(repr=False)


@dataclass(frozen=True)
class RunStarted(JobInfo):
    positions: Positions


@dataclass(frozen=True)
class RunStopped(JobInfo):
    clean: bool
    reason: str


@dataclass(frozen=True)
class SourceError(JobInfo):
    """Kafka or the store does not answer, or records are gone."""

    error: str
    data_loss: bool
    # Whether the run ends because of it.
    fatal: bool
    # The batch that is held up.
    number: int | None


@dataclass(frozen=True)
class SourceRecovered(JobInfo):
    number: int | None


@dataclass(frozen=True)
class BatchEvent(JobInfo):
    number: int
    id: str
    ranges: Ranges
    records: int
    # Where the job stands once this batch has committed.
    positions: Positions
    # Offsets left to read after this batch; unknown under Structured Streaming.
    lag: int | None
    # When the batch was due.
    batch_time: datetime
    # From then until the handler is called, from there until the commit, and the sum.
    scheduling_delay: float = 0
    processing_delay: float = 0
    total_delay: float = 0
    # The age of its oldest record at the time of the event; on a backlog, of the oldest among a sample.
    latency: float | None = None
    # The time spent on each output so far.
    outputs: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class OutputEvent(JobInfo):
    number: int
    output: str
    duration: float | None = None
    error: str | None = None


class Listener:
    """Override what you need. Calls come in order, on a thread of this listener's own.

    An error is logged. A listener that falls 10,000 events behind loses the oldest.
    """

    def on_run_started(self, event: RunStarted) -> None: ...

    def on_batch_submitted(self, event: BatchEvent) -> None: ...

    def on_batch_started(self, event: BatchEvent) -> None: ...

    def on_output_started(self, event: OutputEvent) -> None: ...

    def on_output_completed(self, event: OutputEvent) -> None:
        """Also after a failure, which `event.error` then names."""

    def on_batch_completed(self, event: BatchEvent) -> None:
        """After the commit."""

    def on_batch_failed(self, event: BatchEvent) -> None: ...

    def on_source_error(self, event: SourceError) -> None: ...

    def on_source_recovered(self, event: SourceRecovered) -> None: ...

    def on_run_stopped(self, event: RunStopped) -> None: ...
