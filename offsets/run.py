"""One launch of a job: its lease, its heartbeat, its retries and how it ends."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

from offsets.dead_letters import FloodGuard
from offsets.errors import FencedError, OffsetsError, UnavailableError
from offsets.gate.gate import Gate
from offsets.model import HEARTBEAT_SECONDS, Change, Coordinates, JobState, Plan, RunResult, contains_record
from offsets.monitor.reporter import Reporter
from offsets.outputs import Destinations
from offsets.redaction import describe_failure
from offsets.stores import Lease

log = logging.getLogger("offsets")
T = TypeVar("T")

RETRY_SECONDS = 300
KEEP_LEDGER = timedelta(days=7)
_SECONDS_BETWEEN_PRUNES = 60


class Run:
    def __init__(
        self, lease: Lease, gate: Gate, reporter: Reporter, destinations: Destinations, flood_guard: FloodGuard
    ) -> None:
        self.lease, self.gate, self.reporter = lease, gate, reporter
        self.destinations, self.flood_guard = destinations, flood_guard
        self._state: JobState | None = None
        # The batch being worked on, and its number of records.
        self._in_flight: tuple[Plan, int] | None = None
        self._batches = self._records = 0
        self._holding = False
        self._next_prune = 0.0
        self._over = threading.Event()
        self._speaking = threading.Lock()

    def carry_out(self, work: Callable[[Run], str]) -> RunResult:
        """Call `work`, which returns why it stopped, and record how the run ended."""
        try:
            with self.gate.on_deadline(lambda reason: self._end(False, reason)), closing(self.destinations):
                self.retrying(self._heartbeat)
                threading.Thread(target=self._beat, name="offsets-heartbeat", daemon=True).start()
                self.reporter.run_started(self.retrying(lambda: self.state))
                reason = work(self)
                self._end(True, reason)
        except BaseException as error:
            self.reporter.source_failed(error, fatal=True)
            self._end(False, describe_failure(self.gate.failure or error))
            self.gate.raise_failure()
            raise
        return RunResult(reason, self._batches, self._records)

    @property
    def state(self) -> JobState:
        """Launch, reconnect and a lost commit reply all come through here."""
        if self._state is None:
            self._state = self.lease.load()
            if self._in_flight and self._state.last_batch >= self._in_flight[0].number:
                self._count()
                self.reporter.batch_landed()
        return self._state

    def pass_gate(self) -> str | None:
        """Wait while the job is paused. Returns why no batch may start, if that is so.

        A stop lets an unfinished batch through, whether this run or an earlier one planned it.
        """
        gate = self.gate
        while gate.paused and not gate.reason and not self._in_flight:
            self._holding = True
            self._try_heartbeat()
            gate.wait(None, while_paused=True)
            self._holding = False
            self.reporter.resumed()
        gate.raise_failure()
        return None if (self._in_flight or self._state) and self.state.pending else gate.reason

    def apply(self, change: Change) -> None:
        self.lease.apply(self.state, change)
        self._state = self.state.changed(change)
        self.reporter.happened(change.events)

    def get_skipped_records(self, plan: Plan) -> list[Coordinates]:
        """The records of `plan` that an operator has skipped, by their coordinates in the batch's frame."""
        skips = [record for record in self.state.origin.skips if contains_record(plan.ranges, record)]
        if (letters := self.lease.replayed_letters) is None:
            return skips
        # The offsets of a replay are letter numbers.
        numbers = {record.offset for record in skips}
        return [record for record, letter in letters.items() if letter.number in numbers]

    def start_batch(self, plan: Plan, records: int) -> None:
        self._in_flight = plan, records
        if self.state.pending is None:
            self.lease.plan(plan)
            self._state = replace(self.state, pending=plan)

    def batch_completed(self) -> None:
        assert self.state.pending is not None
        # A group store defers a reset from outside until a publishing batch has finished; reloading applies it.
        self._state = None if self.state.is_publishing else self.state.completed(self.state.pending)
        self._count()
        if time.monotonic() > self._next_prune:
            self._next_prune = time.monotonic() + _SECONDS_BETWEEN_PRUNES
            with suppress(OffsetsError):
                self.lease.prune(KEEP_LEDGER)

    def loop(self, step: Callable[[], str | None], on_retry: Callable[[], None] = lambda: None) -> str:
        """Repeat `step` until it returns why the run is over."""
        while not (reason := self.retrying(step, on_retry)):
            pass
        return reason

    def retrying(self, step: Callable[[], T], on_retry: Callable[[], None] = lambda: None) -> T:
        """Call `step` until Kafka and the store answer, for a bounded time from the first failure."""
        deadline, delay = None, 0.1
        while True:
            try:
                result = step()
            except UnavailableError as error:
                deadline = deadline or time.monotonic() + RETRY_SECONDS
                if time.monotonic() > deadline:
                    raise
                log.warning("Job %s will try again. %s", self.lease.job, error)
                self.reporter.source_failed(error, fatal=False)
            else:
                self.reporter.source_works()
                return result
            self.gate.raise_failure()
            self._state = None
            self.destinations.close()
            on_retry()
            (time.sleep if self.gate.reason or self.gate.paused else self.gate.wait)(delay)
            delay = min(2 * delay, 5)

    def _count(self) -> None:
        assert self._in_flight is not None
        (plan, records), self._in_flight = self._in_flight, None
        self._batches, self._records = self._batches + 1, self._records + records
        log.info("Job %s committed batch %d with %d records.", plan.job, plan.number, records)

    def _beat(self) -> None:
        while not self._over.wait(HEARTBEAT_SECONDS):
            self._try_heartbeat()

    def _try_heartbeat(self) -> None:
        try:
            self._heartbeat()
        except FencedError as error:
            self.gate.fail(error)
        except OffsetsError as error:
            log.debug("No heartbeat: %s", error)

    def _heartbeat(self) -> None:
        gate = self.gate
        with self._speaking:
            if self._over.is_set():
                return
            phase = "stopping" if gate.reason else "paused" if self._holding else "running"
            request = {"stop_request": gate.lasting_request} if gate.lasting_request else {}
            board = self.lease.heartbeat(phase=phase, **request)
        gate.set_paused(bool(board.paused))
        if board.stop_request and not gate.reason:
            log.warning("Job %s is stopping because of %s.", self.lease.job, board.stop_request)
            gate.close(board.stop_request)

    def _end(self, clean: bool, reason: str) -> None:
        self._over.set()
        # No heartbeat may bring back a request that this run has answered; but one may be stuck.
        if self._speaking.acquire(timeout=1):
            self._speaking.release()
        self.reporter.run_stopped(clean, reason)
        for _ in range(2):  # The first try may find a connection that has died.
            with suppress(OffsetsError):
                if clean:
                    with suppress(FencedError):
                        self.lease.heartbeat(stop_request=None)
                return self.lease.end(clean, reason)
        log.warning("Job %s could not record how it ended, so it will show as crashed.", self.lease.job)
        return None
