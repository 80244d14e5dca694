"""Turns what a run does into events, and delivers them without ever making the run wait."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from offsets.engines import Records
from offsets.errors import DataLossError, UnavailableError
from offsets.kafka.settings import KafkaSettings
from offsets.model import Event, JobState, Plan, Positions
from offsets.monitor.listener import (
    BatchEvent,
    JobInfo,
    Listener,
    OutputEvent,
    RunStarted,
    RunStopped,
    SourceError,
    SourceRecovered,
)
from offsets.redaction import describe_failure, without_credentials

log = logging.getLogger("offsets")

QUEUE_LENGTH = 10_000
FLUSH_SECONDS = 5.0


class _Mailbox:
    def __init__(self, listener: Listener) -> None:
        self._listener, self._name = listener, type(listener).__name__
        self._events: deque[tuple[str, JobInfo] | None] = deque(maxlen=QUEUE_LENGTH)
        self._arrived = threading.Condition()
        self._overflowed = False
        self.thread = threading.Thread(target=self._deliver, name="offsets-listener", daemon=True)
        self.thread.start()

    def put(self, item: tuple[str, JobInfo] | None) -> None:
        with self._arrived:
            if len(self._events) == self._events.maxlen and not self._overflowed:
                self._overflowed = True
                log.warning("The listener %s is too slow, and misses events.", self._name)
            self._events.append(item)
            self._arrived.notify()

    def abandon(self) -> None:
        with self._arrived:
            self._events.clear()
            self.put(None)

    def _deliver(self) -> None:
        failing: set[str] = set()
        while item := self._next():
            method, event = item
            try:
                getattr(self._listener, method)(event)
                failing.discard(method)
            except Exception as error:
                if method not in failing:
                    log.warning(
                        "%s.%s failed, and the job goes on: %s", self._name, method, without_credentials(repr(error))
                    )
                failing.add(method)

    def _next(self) -> tuple[str, JobInfo] | None:
        with self._arrived:
            self._arrived.wait_for(lambda: self._events)
            return self._events.popleft()


class Reporter:
    def __init__(self, job: str, listeners: Sequence[Listener], kafka: KafkaSettings, interval: float) -> None:
        self.info = vars(JobInfo(job, socket.gethostname(), datetime.now(UTC), interval, kafka))
        self._mailboxes = [_Mailbox(listener) for listener in listeners]
        self._source_is_failing = False
        self._batch: BatchReport | None = None
        self._next_batch: int | None = None
        self._due = self._looked_at = time.time()
        self._overdue_from: float | None = None

    def send(self, method: str, event: JobInfo) -> None:
        for mailbox in self._mailboxes:
            mailbox.put((method, event))

    def run_started(self, state: JobState) -> None:
        self._next_batch = state.last_batch + 1
        self.send("on_run_started", RunStarted(**self.info, positions=state.positions))

    def run_stopped(self, clean: bool, reason: str) -> None:
        self.send("on_run_stopped", RunStopped(**self.info, clean=clean, reason=reason))

    def looking(self) -> None:
        """The job begins to look for a batch. If the last one overran its interval, this one was due earlier."""
        self._looked_at = time.time()
        self._due, self._overdue_from = min(self._looked_at, self._overdue_from or self._looked_at), None

    def resumed(self) -> None:
        self._overdue_from = None

    def happened(self, events: Sequence[Event]) -> None:
        for event in events:
            log.log(logging.WARNING if event.kind == "data_loss" else logging.INFO, event.message)
            if event.kind == "data_loss":
                self._source_error(event.message, data_loss=True, fatal=False)

    def source_failed(self, error: BaseException, fatal: bool) -> None:
        if isinstance(error, UnavailableError | DataLossError):
            self._source_is_failing = True
            self._source_error(describe_failure(error), isinstance(error, DataLossError), fatal)

    def source_works(self) -> None:
        if self._source_is_failing:
            self._source_is_failing = False
            self.send("on_source_recovered", SourceRecovered(**self.info, number=self._next_batch))

    @contextmanager
    def batch(self, plan: Plan, records: Records, lag: int | None, positions: Positions) -> Iterator[BatchReport]:
        due = datetime.fromtimestamp(self._due, UTC)
        facts: Any = *self.info.values(), plan.number, plan.id, plan.ranges, records.count, positions, lag, due
        report = self._batch = BatchReport(self, BatchEvent(*facts), records.oldest)
        self._next_batch = plan.number
        report.send("on_batch_submitted")
        try:
            yield report
        except BaseException as error:
            # After an outage the batch is tried again, or turns out to have landed.
            if not isinstance(error, UnavailableError):
                report.send("on_batch_failed", describe_failure(error))
            raise
        self.batch_landed()

    def batch_landed(self) -> None:
        if report := self._batch:
            report.send("on_batch_completed")
            self._batch, self._next_batch = None, report.event.number + 1
            self._overdue_from = self._looked_at + self.info["interval"]

    def close(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        for mailbox in self._mailboxes:
            mailbox.put(None)
        for mailbox in self._mailboxes:
            mailbox.thread.join(deadline - time.monotonic())
            mailbox.abandon()

    def _source_error(self, error: str, data_loss: bool, fatal: bool) -> None:
        event = SourceError(**self.info, error=error, data_loss=data_loss, fatal=fatal, number=self._next_batch)
        self.send("on_source_error", event)


class BatchReport:
    def __init__(self, reporter: Reporter, event: BatchEvent, oldest: int | None) -> None:
        self._reporter, self.event, self._oldest = reporter, event, oldest
        self._started_at: float | None = None
        self._durations: dict[str, float] = {}

    @property
    def outputs(self) -> list[str]:
        return list(self._durations)

    def started(self) -> None:
        self._started_at = time.time()
        self.send("on_batch_started")

    @contextmanager
    def output(self, name: str) -> Iterator[None]:
        event, start = OutputEvent(**self._reporter.info, number=self.event.number, output=name), time.monotonic()
        self._reporter.send("on_output_started", event)
        try:
            yield
        except BaseException as error:
            event = replace(event, error=describe_failure(error))
            raise
        finally:
            duration = time.monotonic() - start
            self._durations[name] = self._durations.get(name, 0) + duration
            self._reporter.send("on_output_completed", replace(event, duration=duration))

    def send(self, method: str, error: str | None = None) -> None:
        now, due = time.time(), self.event.batch_time.timestamp()
        started = self._started_at or now
        event = replace(
            self.event,
            scheduling_delay=started - due,
            processing_delay=now - started,
            total_delay=now - due,
            latency=max(0.0, now - self._oldest / 1000) if self._oldest and self._oldest > 0 else None,
            outputs=dict(self._durations),
            error=error,
        )
        self._reporter.send(method, event)
