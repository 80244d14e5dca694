"""What every kind of stream shares: its arguments, and the way from a launch to a claimed run."""

from __future__ import annotations

import os
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from typing import Any, TypeVar

from offsets.arguments import job_name, one_of, refuse_reserved_name, seconds
from offsets.batch import Handler
from offsets.dead_letters import FloodGuard
from offsets.errors import ConfigError
from offsets.gate.gate import Gate
from offsets.gate.signals import Signals
from offsets.gate.sources import Launch, StopSource, Watch
from offsets.kafka.settings import KafkaSettings
from offsets.model import Change, JobState, RunRecord, RunResult
from offsets.monitor.listener import Listener
from offsets.monitor.mirror import GroupMirror
from offsets.monitor.reporter import Reporter
from offsets.outputs import Destinations
from offsets.run import Run
from offsets.stores import GroupStore, StoreArgument, open_store
from offsets.stores.upgrade import upgrade_origin

T = TypeVar("T")
# What a stream needs to work: its Spark session if any, and its loop, which returns why it ended.
Prepared = tuple[Any, Callable[[Run], str]]


def _all_of(argument: str, given: Sequence[T], kind: type) -> tuple[T, ...]:
    items = tuple(given) if isinstance(given, Sequence) else (given,)
    if not all(isinstance(item, kind) for item in items):
        raise ConfigError(f"{argument} takes objects of {kind.__module__.rpartition('.')[0]}.{kind.__name__}.")
    return items


def _describe_driver(spark: Any) -> dict[str, Any]:
    driver = {"host": socket.gethostname(), "pid": os.getpid()}
    if spark:
        attempt = spark.sparkContext._jsc.sc().applicationAttemptId()
        driver |= {"application_id": spark.sparkContext.applicationId}
        driver |= {"attempt": int(attempt.get())} if attempt.isDefined() else {}
    return driver


class Stream(ABC):
    def __init__(
        self,
        job: str,
        settings: KafkaSettings,
        store: StoreArgument,
        *,
        interval: float = 0,
        if_running: str = "take_over",
        stop_on: Sequence[StopSource] = (),
        drain_timeout: float = 1200,
        listeners: Sequence[Listener] = (),
        max_dead_letters: float = 1,
    ) -> None:
        self.job, self._settings = job_name(job), settings
        self._store = open_store(store)
        self._store.use_kafka(settings)
        self._interval = seconds("interval", interval)
        self._takes_over = one_of("if_running", if_running, "take_over", "fail") == "take_over"
        self._stop_on = _all_of("stop_on", stop_on, StopSource)
        self._gate = Gate(seconds("drain_timeout", drain_timeout))
        self._listeners = _all_of("listeners", listeners, Listener)
        mirrored = {each.group for each in self._listeners if isinstance(each, GroupMirror)}
        if isinstance(self._store, GroupStore) and self._store.group in mirrored:
            raise ConfigError("A GroupMirror would move the store's own group, which lag tools see already. Remove it.")
        self._flood_guard = FloodGuard(max_dead_letters)
        self._running = threading.Lock()
        self._before_launch: list[RunRecord | None] = []

    def run(self, handler: Handler, *, until: Any = None) -> RunResult:
        """Call `handler` with each batch. Returns on a clean stop, and raises otherwise.

        What the handler writes through the batch appears exactly once. Its other effects are repeated
        if the process dies before the batch commits; `batch.id` is then the same.

        `until` is "caught_up" (the log's ends at launch), an aware datetime, or `{topic: {partition: end}}`.
        """
        with Signals([self._gate]) as signals:
            return self._launch(handler, until, signals)

    def stop(self) -> None:
        """Ask for a clean stop, from any thread. The batch in flight finishes first."""
        self._gate.close("stop()")

    @property
    def previous_run(self) -> RunRecord | None:
        """The run before this one, or None on a first launch. `.clean` and `.reason` tell how it ended."""
        if self._before_launch:
            return self._before_launch[0]
        with self._store:
            self._store.check(create=True)
            return next((status.run for status in self._store.statuses(self.job)), None)

    @abstractmethod
    def _prepare(self, state: JobState, handler: Handler, until: Any) -> AbstractContextManager[Prepared]:
        """Do all that can fail for bad input, before the claim fences a run that may be healthy."""

    def _check_job_name(self, stored: JobState | None) -> None:
        refuse_reserved_name(self.job, stored)

    def _launch(self, handler: Handler, until: Any, signals: Signals) -> RunResult:
        if not callable(handler):
            raise ConfigError(f"The handler must be a function that takes a batch, not {type(handler).__name__}.")
        if not self._running.acquire(blocking=False):
            raise ConfigError(f"This stream of job {self.job!r} is already running. Call run() once at a time.")
        try:
            with self._store, ExitStack() as stack:
                return self._claim_and_work(handler, until, signals, stack)
        finally:
            # A stop request is used up by the run that it stops.
            self._gate = Gate(self._gate.drain_timeout)
            self._running.release()

    def _claim_and_work(self, handler: Handler, until: Any, signals: Signals, stack: ExitStack) -> RunResult:
        store, gate = self._store, self._gate
        store.check(create=True)
        after_run = None if self._takes_over else store.last_run_once_idle(self.job)
        known = next(iter(store.statuses(self.job)), None)
        self._check_job_name(known.state if known else None)
        state, previous = (known.state, known.run) if known else (JobState(self.job, ""), None)
        self._before_launch = [previous]
        reporter = stack.enter_context(closing(Reporter(self.job, self._listeners, self._settings, self._interval)))
        try:
            spark, work = stack.enter_context(self._prepare(state, handler, until))
            if spark:
                signals.watch_jvm(spark)
        except Exception as error:
            # A signal to the whole group kills a JVM that is still starting.
            if not gate.reason:
                reporter.source_failed(error, fatal=True)
                raise
        if gate.reason:
            gate.raise_failure()
            return RunResult(gate.reason, 0, 0)
        watch = stack.enter_context(Watch(self._stop_on, Launch(self.job, gate, spark, previous)))
        watch.start()
        lease = store.claim(
            self.job,
            _describe_driver(spark) | {"watching": list(watch.answering), "interval": self._interval},
            after_run,
        )
        run = Run(lease, gate, reporter, Destinations(lease, self._settings), self._flood_guard)
        return run.carry_out(partial(self._upgrade_and_work, work))

    def _upgrade_and_work(self, work: Callable[[Run], str], run: Run) -> str:
        if run.retrying(lambda: run.state.origin.letter_upgrade) is None:
            run.retrying(lambda: run.apply(Change(upgrade_origin(self._store, run.state))))
        return work(run)
