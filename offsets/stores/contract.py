"""What every store promises. Any method may raise `UnavailableError`; the write may then have landed."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from offsets.errors import ConfigError, FencedError
from offsets.model import (
    Board,
    Change,
    Coordinates,
    DeadLetter,
    Event,
    History,
    JobState,
    JobStatus,
    LedgerRow,
    Outcome,
    Plan,
    Range,
    Step,
    listed,
)
from offsets.stores.marks import PublishingMark, decode_excluded, encode_excluded, find_mark

if TYPE_CHECKING:
    from offsets.kafka.producer import Transactor
    from offsets.kafka.settings import KafkaSettings

NO_RECORDED_END = "its process ended without a word"


class Transaction(ABC):
    """The writes of one batch. It opens at first use."""

    @abstractmethod
    def complete(self, outcome: Outcome) -> None:
        """Check the run, move each position from its range's start to its end, and commit it all."""

    @abstractmethod
    def explain(self, error: BaseException) -> BaseException:
        """`UnavailableError` if the store, not the handler, is behind `error`; otherwise `error`."""

    @abstractmethod
    def close(self) -> None:
        """Discard what is not committed."""


class Lease(ABC):
    """One run's right to write a job. Once a newer run has claimed it, every write raises `FencedError`."""

    job: str
    number: int
    # The Kafka cluster whose output can join this store's transactions.
    cluster_id: str | None = None
    # Set for an operator's --force. See `check_abandonment`.
    may_abandon_batch = False
    # Set by a replay: the letters of its current batch, by their coordinates in the frame.
    replayed_letters: Mapping[Coordinates, DeadLetter] | None = None
    _token: str
    _has_deleted_old_marks = False

    @abstractmethod
    def load(self) -> JobState:
        """The job as it stands, after settling any write of this run whose outcome is unknown."""

    def apply(self, state: JobState, change: Change) -> None:
        """Store `state.changed(change)`. Only a new generation discards an unfinished batch."""
        if change.generation and find_mark(self._read_marks(), state.pending):
            check_abandonment(replace(state, is_publishing=True), self.may_abandon_batch)
            message = f"Batch {state.last_batch + 1} was abandoned with --force. It may have been published."
            change = replace(change, events=(Event("abandoned_batch", message), *change.events))
        self._write_change(state, change)

    @abstractmethod
    def _write_change(self, state: JobState, change: Change) -> None: ...

    @abstractmethod
    def plan(self, plan: Plan) -> None:
        """Store `plan` as the unfinished ledger row."""

    @abstractmethod
    def begin(self, plan: Plan) -> Transaction: ...

    @abstractmethod
    def check(self) -> None:
        """Raise if the run is fenced. Like the next two, it is safe from any thread, during a batch."""

    @abstractmethod
    def post(self, **changes: Any) -> Board:
        """Change fields of the job's board, with a fresh heartbeat, and return all of it."""

    def lock_transactor(self) -> AbstractContextManager[Transactor]:
        """Exclusive use of the store's producer, outside any transaction. Only for a lease with a `cluster_id`."""
        raise NotImplementedError

    def heartbeat(self, **changes: Any) -> Board:
        self.check()
        return self.post(**changes)

    def mark_publishing(self, plan: Plan, excluded: Mapping[Coordinates, str] = MappingProxyType({})) -> None:
        """Record, outside the batch's transaction, that `plan` is about to be published without `excluded`."""
        self.check()
        self._write_mark(PublishingMark(self._token, self.number, plan.id), encode_excluded(excluded))
        old_tokens = set() if self._has_deleted_old_marks else {mark.token for mark in self._read_marks()}
        # An operator first fences and then reads the marks, so one of the two always sees the other.
        # It also proves that `old_tokens` holds none of a newer run.
        self.check()
        if old_tokens := old_tokens - {self._token}:
            self._delete_marks(old_tokens)
        self._has_deleted_old_marks = True

    def get_excluded_records(self, plan: Plan) -> Mapping[Coordinates, str] | None:
        """The `excluded` of `mark_publishing`. None if `plan` is not publishing, or its mark predates exclusions."""
        mark = find_mark(self._read_marks(), plan)
        encoded = self._read_excluded(mark) if mark else None
        return None if encoded is None else decode_excluded(encoded)

    def _load_publishing_flag(self, state: JobState, board: Board) -> JobState:
        """Also converts the mark in `board.publishing`, which would match a later batch of the same number."""
        marks = self._read_marks()
        state = with_publishing_flag(state, marks, board)
        if board.publishing is not None:
            if state.pending and state.is_publishing and not find_mark(marks, state.pending):
                self._write_mark(PublishingMark(self._token, self.number, state.pending.id), None)
            self._clear_legacy_mark()
        return state

    @abstractmethod
    def _read_marks(self) -> Collection[PublishingMark]: ...

    @abstractmethod
    def _read_excluded(self, mark: PublishingMark) -> bytes | None: ...

    @abstractmethod
    def _write_mark(self, mark: PublishingMark, excluded: bytes | None) -> None: ...

    @abstractmethod
    def _delete_marks(self, tokens: Collection[str]) -> None: ...

    @abstractmethod
    def _clear_legacy_mark(self) -> None: ...

    def prune(self, age: timedelta) -> None:  # noqa: B027
        """Remove some of the ledger rows that are older than `age`, unless the store does so itself."""

    def delete(self) -> None:
        """Remove all that the store has of the job."""
        check_abandonment(self.load(), self.may_abandon_batch)
        self._delete_job()

    @abstractmethod
    def _delete_job(self) -> None: ...

    @abstractmethod
    def end(self, clean: bool, reason: str) -> None:
        """Record how the run ended. A fenced run may do this too."""

    def fenced(self) -> FencedError:
        return FencedError(
            f"Run {self.number} of job {self.job!r} is fenced: a newer run has taken over, or the job was "
            "changed or deleted. This run commits nothing more. Make sure that only one copy is launched."
        )


class Store(ABC):
    # For messages; it holds no secret.
    location: str

    @abstractmethod
    def migrate(self) -> None: ...

    def migration_sql(self, from_revision: str | None = None) -> str:
        raise ConfigError(f"The store {self.location} has no SQL. Run migrate without --sql.")

    @abstractmethod
    def check(self, create: bool = False) -> None:
        """Raise unless the store is reachable and of this version. `create` sets up a new local one."""

    @abstractmethod
    def claim(self, job: str, driver: Mapping[str, Any] | None, after_run: int | None = None) -> Lease:
        """Start a new run and fence all earlier ones. With `after_run`, only if that is still the last.

        An operator passes no `driver`: that fences too, but counts as no run.
        """

    @abstractmethod
    def post(self, job: str, **changes: Any) -> Board:
        """Change fields of the job's board. It does not wait for a batch."""

    @abstractmethod
    def recent_batches(self, job: str | None, count: int) -> dict[str, list[LedgerRow]]:
        """The last completed batches of each job, oldest first, perhaps without their ranges."""

    @abstractmethod
    def dead_letter_span(self, job: str) -> Range:
        """The numbers of the job's dead letters."""

    @abstractmethod
    def dead_letters(self, job: str, span: Range) -> Generator[DeadLetter, None, None]:
        """Oldest first, including those that are replayed or superseded."""

    def for_replay(self) -> Store:
        """The store that keeps the position of a replay of dead letters."""
        return self

    def get_owner_store(self) -> Store:
        """The inverse of `for_replay`."""
        return self

    def use_kafka(self, settings: KafkaSettings) -> None:  # noqa: B027
        """Offer the job's client settings to a store that lives in Kafka."""

    @abstractmethod
    def statuses(self, job: str | None = None) -> list[JobStatus]:
        """Every job by name, or just `job` if it exists."""

    @abstractmethod
    def history(self, job: str, limit: int | None = None) -> AbstractContextManager[History[LedgerRow]]:
        """The whole past, or the newest `limit` entries of each kind."""

    def ledger(self, job: str) -> AbstractContextManager[History[LedgerRow | Step]]:
        """The whole past, perhaps with no more than `verify` needs."""
        return self.history(job)

    @abstractmethod
    def close(self) -> None:
        """Let go of connections. The store opens new ones if it is used again."""

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def find_state(self, job: str) -> JobState | None:
        return next((status.state for status in self.statuses(job)), None)

    def status(self, job: str) -> JobStatus:
        if found := self.statuses(job):
            return found[0]
        known = listed(status.state.job for status in self.statuses()) or "none"
        raise ConfigError(f"The store {self.location} has no job {job!r}. Check the name; its jobs are: {known}.")

    def last_run_once_idle(self, job: str) -> int:
        """The number of the last run, which is not alive. Of a fresh crash, only waiting can tell."""
        first = latest = self.statuses(job)
        while latest and latest[0].alive:
            if latest[0].board.heartbeat_at != first[0].board.heartbeat_at:
                raise already_running(job)
            time.sleep(0.2)
            latest = self.statuses(job)
        return latest[0].run.number if latest and latest[0].run else 0


def check_abandonment(state: JobState, force: bool, action: str = "Discarding it") -> None:
    """Raise unless the unfinished batch of `state` may be discarded or changed.

    A publishing batch may be in some sinks already. Only finishing it under its id keeps them from repeating it.
    """
    if state.is_publishing and not force:
        how_to_finish = (
            "Replay the dead letters once to complete it"
            if state.is_replay
            else "Run the job once to complete it, with on_data_loss='skip' if its records are gone"
        )
        raise ConfigError(
            f"Batch {state.last_batch + 1} of job {state.job!r} may already be in Kafka, files or Delta, but is not "
            f"committed. {action} may repeat output. {how_to_finish}; or add --force, and accept that."
        )


def with_publishing_flag(state: JobState, marks: Collection[PublishingMark], board: Board) -> JobState:
    plan = state.pending
    return replace(state, is_publishing=bool(plan and (find_mark(marks, plan) or board.publishing == plan.number)))


def already_running(job: str) -> FencedError:
    return FencedError(f"Job {job!r} is already running; `python -m offsets show` tells where. Stop it first.")
