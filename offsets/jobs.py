"""The operator's verbs. The command line and the web page are thin faces over these."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from offsets.arguments import job_name, one_of, refuse_reserved_name, seconds
from offsets.errors import ConfigError, OffsetsError
from offsets.kafka.cluster import Cluster
from offsets.kafka.credentials import has_brokers, resolve_settings
from offsets.kafka.settings import KafkaArgument, KafkaSettings
from offsets.model import REPLAY_SUFFIX, DeadLetter, JobState, JobStatus, Origin, listed
from offsets.operations import imports
from offsets.operations.files import read_text
from offsets.operations.formats import format_positions, parse_coordinates, parse_positions
from offsets.operations.health import WINDOW
from offsets.operations.history import history_entries
from offsets.operations.moves import Move, Operation
from offsets.operations.reports import job_reports
from offsets.operations.reset import Reset, plan_replay_reset
from offsets.operations.stopping import Progress, stop_job, watch
from offsets.planning import ledger_faults
from offsets.redaction import without_credentials
from offsets.stores import Store, StoreArgument, open_store
from offsets.stores.contract import check_abandonment
from offsets.stores.queue import DeadLetterQueue

Report = dict[str, Any]
FilePath = str | os.PathLike[str]
# A little over the default drain_timeout.
STOP_TIMEOUT = 1230


def _silent(_: str) -> None:
    pass


def _the_one(**choices: Any) -> tuple[str, Any]:
    given = [(name, value) for name, value in choices.items() if value is not None and value is not False]
    if len(given) != 1:
        raise ConfigError(f"Give exactly one of {listed(('--' + name.replace('_', '-') for name in choices), 20)}.")
    return given[0]


class Jobs:
    """The jobs of one store. `kafka` adds credentials, or other brokers, to those that each job remembers.

    `reset`, `import_` and `delete` change nothing unless `execute` is true; they return a preview either way.
    """

    def __init__(self, store: StoreArgument = None, *, kafka: KafkaArgument | None = None) -> None:
        self._kafka = dict(kafka) if isinstance(kafka, Mapping) else {"bootstrap.servers": kafka} if kafka else {}
        self._store = open_store(store, self._kafka)

    def show(self, job: str | None = None) -> list[Report]:
        """Where each job stands. The log's bounds and the lag are None if the broker cannot be reached."""
        with self._opened(job) as store:
            statuses = [each for each in _named(store, job) if job or not each.state.is_replay]
            return job_reports(statuses, store.recent_batches(job, WINDOW), self._kafka, self._list_origins())

    def alert(self, reports: Sequence[Report], url: str) -> None:
        """Send one message for each job of `reports` whose health has changed since the last message."""
        from offsets.monitor.alerts import Channel

        channel = Channel(url)
        with self._opened() as store:
            told = {status.state.job: status.board.alerted or "OK" for status in store.statuses()}
            for report in (each for each in reports if each["health"] != told.get(each["job"], "OK")):
                host = report["run"]["driver"]["host"] if report["run"] else "none"
                what = f"is {report['health']} ({report['state']})"
                channel.send(report["job"], host, report["last_batch"], what, report["cause"] or "All is well again.")
                store.post(report["job"], alerted=report["health"])

    def history(self, job: str, limit: int = 20) -> list[Report]:
        """The newest batches, runs and events, oldest first."""
        return self.past(job, limit)[-limit:]

    def past(self, job: str, limit: int) -> list[Report]:
        """Like `history`, with up to `limit` entries of each kind."""
        with self._opened(job) as store:
            status = store.status(job)
            with store.history(job, limit) as past:
                return history_entries(status, past)

    def verify(self, job: str | None = None) -> dict[str, list[str]]:
        """For each job, every gap or overlap in its ledger and every position that disagrees with it."""
        faults = {}
        with self._opened() as store:
            for status in _named(store, job):
                with store.ledger(status.state.job) as past:
                    faults[status.state.job] = list(ledger_faults(past))
        return faults

    def export(self, job: str, format: str = "csv", *, force: bool = False) -> str:
        """The positions as Kafka's CSV, or with "json" as Spark's offsets JSON.

        A job that ended inside a publishing batch needs `force`, since its positions precede that output.
        """
        with self._opened() as store:
            status = store.status(job)
        state = status.state
        check_abandonment(state, force or status.alive, "Continuing from exported positions")
        positions = {at: to for at, to in state.positions.items() if at.topic in (state.origin.topics or [at.topic])}
        return format_positions(positions, one_of("format", format, "csv", "json"))

    def dead_letters(self, job: str, limit: int | None = None) -> Iterator[Report]:
        """All that are not superseded, or the newest `limit`, oldest first.

        `replayed` tells whether a replay has processed one.
        """
        with self._opened() as store, store.for_replay() as replays:
            store.status(job)
            replay_state, queue = _find_replay_state(replays, job), DeadLetterQueue(store, job)
            span = queue.span

            def read_reports(first_number: int) -> Iterator[Report]:
                for letter, status in queue.read_letters(span._replace(start=first_number), replay_state):
                    if status != "superseded":
                        yield _build_letter_report(letter, is_replayed=status == "replayed")

            if limit is None:
                yield from read_reports(0)
                return
            # Superseded letters take up numbers too, and in a topic so do chunks and transaction markers.
            window = 2 * max(limit, 1)
            while len(newest := deque(read_reports(max(0, span.end - window)), limit)) < limit and window < span.end:
                window *= 4
            yield from newest

    def stop(
        self, job: str, *, timeout: float | None = STOP_TIMEOUT, yarn: str | None = None, progress: Progress = _silent
    ) -> str:
        """Returns once the run has ended, and raises if it has not by `timeout`. With None, it only asks.

        `yarn` is the address of the ResourceManager, which then kills the application at the timeout.
        """
        with self._opened(job) as store:
            return stop_job(store, job, timeout and seconds("timeout", timeout), yarn, progress)

    def pause(self, job: str, *, timeout: float | None = STOP_TIMEOUT, progress: Progress = _silent) -> None:
        """Start no batch until `resume`, even after a restart. With a `timeout`, waits for the batch in flight."""
        with self._opened() as store:
            store.status(job)
            store.post(job, paused=True)
            if (
                timeout is not None
                and watch(store, job, lambda now: now.phase != "running", timeout, progress).phase == "running"
            ):
                raise OffsetsError(
                    f"Job {job!r} is still in a batch after {timeout:g} s. It will pause when that ends."
                )

    def resume(self, job: str) -> None:
        """Undo `pause`. It also withdraws a stop request that a crashed run left unanswered."""
        with self._opened() as store:
            store.post(job, paused=False, **({} if store.status(job).alive else {"stop_request": None}))

    def reset(
        self,
        job: str,
        *,
        to_earliest: bool = False,
        to_latest: bool = False,
        to_current: bool = False,
        to_offset: int | None = None,
        shift_by: int | None = None,
        to_datetime: datetime | str | None = None,
        by_duration: timedelta | str | None = None,
        from_file: FilePath | None = None,
        to_batch: int | None = None,
        topics: Sequence[str] = (),
        all_topics: bool = False,
        reason: str | None = None,
        force: bool = False,
        execute: bool = False,
    ) -> Report:
        """Move a stopped job. `topics` holds "topic" or "topic:0,1"; `to_batch` is the first batch to read again."""
        flag, value = _the_one(
            to_earliest=to_earliest,
            to_latest=to_latest,
            to_current=to_current,
            to_offset=to_offset,
            shift_by=shift_by,
            to_datetime=to_datetime,
            by_duration=by_duration,
            from_file=from_file,
            to_batch=to_batch,
        )
        what = f"Reset {flag.replace('_', ' ')}" + ("" if value is True else f" {value}")
        with self._opened(job) as store:
            operation = Operation(store, job, force)
            if operation.state.is_replay:
                return operation.move("reset", what, partial(plan_replay_reset, store, from_file), reason, execute)
            whole = all_topics or (flag == "to_batch" and not topics)
            scope = [topics] if isinstance(topics, str) else topics
            reset = Reset(store, Cluster(self._settings(operation.state)), flag, value, scope, whole)
            return operation.move("reset", what, reset.plan, reason, execute)

    def import_(
        self,
        job: str,
        *,
        from_file: FilePath | None = None,
        from_group: str | None = None,
        from_checkpoint: FilePath | None = None,
        reason: str | None = None,
        force: bool = False,
        execute: bool = False,
    ) -> Report:
        """Set the positions of a job, which may be new. Its next launch checks them against the log."""
        flag, value = _the_one(from_file=from_file, from_group=from_group, from_checkpoint=from_checkpoint)
        with self._opened(create=execute) as store:
            operation = Operation(store, job_name(job), force, may_be_new=True)
            refuse_reserved_name(job, operation.state)
            if flag == "from_group":
                positions, notes = imports.from_group(self._settings(operation.state), value)
            elif flag == "from_checkpoint":
                positions, notes = imports.from_checkpoint(os.fspath(value), force or not execute)
            else:
                positions, notes = parse_positions(read_text(Path(value)), str(value), [job]), []
            what = f"Imported {flag.replace('_', ' ')} {without_credentials(value)}"

            def plan_move(state: JobState) -> Move:
                return Move(positions, state.get_origin_without_stale_epochs(positions), notes)

            return operation.move("import", what, plan_move, reason, execute)

    def skip(
        self, job: str, record: str, *, reason: str | None = None, force: bool = False, execute: bool = True
    ) -> None:
        """Have the job set the record "topic:partition:offset" aside as a dead letter, and keep its neighbours.

        A record of a publishing batch needs `force`, since it may be in an output already.
        """
        with self._opened(job) as store:
            Operation(store, job).skip(parse_coordinates(record), reason, force, execute)

    def delete(self, job: str, *, force: bool = False, execute: bool = False) -> Report:
        """Remove a stopped job's positions, history and dead letters. Its output stays."""
        with self._opened() as store, store.for_replay() as replays:
            operation = Operation(store, job, force)
            letters = sum(1 for _ in store.dead_letters(job, store.dead_letter_span(job)))
            replay_state = _find_replay_state(replays, job)
            operations = [Operation(replays, replay_state.job, force), operation] if replay_state else [operation]
            for each in operations:
                check_abandonment(each.state, force)
            for each in operations if execute else ():
                each.claim()[0].delete()
        state = operation.state
        partitions = [{**at._asdict(), "offset": offset} for at, offset in sorted(state.positions.items())]
        return {
            "job": job,
            "executed": execute,
            "batches": state.last_batch,
            "dead_letters": letters,
            "partitions": partitions,
        }

    @contextmanager
    def _opened(self, job: str | None = None, create: bool = False) -> Iterator[Store]:
        """If `job` names a replay, the store that keeps it."""
        with self._store as store:
            store.check(create)
            if job and job.endswith(REPLAY_SUFFIX) and not store.statuses(job):
                with store.for_replay() as replays:
                    yield replays
            else:
                yield store

    def _settings(self, state: JobState) -> KafkaSettings:
        brokers = state.origin.brokers or getattr(self._store, "brokers", "")
        if not brokers and not has_brokers(self._kafka):
            raise ConfigError(f"Job {state.job!r} has not met its brokers yet. Add --bootstrap-server.")
        return resolve_settings(self._kafka, brokers, self._list_origins())

    def _list_origins(self) -> list[Origin]:
        """Of every job, if they decide which cluster the `kafka` settings are for. The store must be open."""
        if not self._kafka or has_brokers(self._kafka):
            return []
        return [status.state.origin for status in self._store.statuses()]


def _find_replay_state(replays: Store, job: str) -> JobState | None:
    state = replays.find_state(job + REPLAY_SUFFIX)
    return state if state and state.is_replay else None


def _build_letter_report(letter: DeadLetter, is_replayed: bool) -> Report:
    fields = {name: value for name, value in vars(letter).items() if name not in ("source_batch", "source_ranges")}
    return {**fields, "replayed": is_replayed}


def _named(store: Store, job: str | None) -> list[JobStatus]:
    return store.statuses() if job is None else [store.status(job)]
