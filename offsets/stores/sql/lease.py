"""A run's writes to the SQL store. Each names the run's token in its WHERE clause."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
from sqlalchemy import Connection, Executable, bindparam, exists, func, select, tuple_

from offsets.errors import StoreError, UnavailableError
from offsets.model import REPLAY_SUFFIX, Board, Change, DeadLetter, Event, JobState, Outcome, Plan, Range, listed, nest
from offsets.stores.contract import Lease, Transaction
from offsets.stores.letters import add_sources
from offsets.stores.marks import PublishingMark
from offsets.stores.sql.database import Database
from offsets.stores.sql.letters import insert_letter_rows
from offsets.stores.sql.rows import next_number, read_boards, read_marks, read_states
from offsets.stores.sql.schema import (
    batches,
    dead_letters,
    events,
    jobs,
    key_versions,
    positions,
    publishing_marks,
    runs,
    signals,
)
from offsets.stores.sql.transaction import SqlTransaction

_MOST_ROWS_PER_PRUNE = 20_000
_MOVE = (
    positions.update()
    .where(positions.c.job == bindparam("name"))
    .where(positions.c.topic == bindparam("in_topic"), positions.c.partition == bindparam("in_partition"))
    .where(positions.c.next_offset == bindparam("start"))
    .values(next_offset=bindparam("end"))
)


class SqlLease(Lease):
    def __init__(self, database: Database, job: str, number: int, token: str) -> None:
        self._database, self.job, self.number, self._token = database, job, number, token
        self._ours = (jobs.c.job == job) & (jobs.c.token == token)
        # Built once, since every heartbeat asks.
        self._is_ours = select(jobs.c.token).where(self._ours)
        insert = database.insert(publishing_marks)
        self._upsert_mark = insert.on_conflict_do_update(
            index_elements=["job", "token"], set_={name: insert.excluded[name] for name in ("batch_id", "excluded")}
        )

    def load(self) -> JobState:
        # Being alone means that a commit whose reply was lost has either landed or never will.
        with self._database.transaction(self.job, alone_if=exists().where(self._ours)) as connection:
            self._check_on(connection)
            [state] = read_states(connection, self.job)
        planned = state.pending.ranges if state.pending else ()
        if moved := [each for each in planned if state.positions.get(each.source) != each.start]:
            raise self._make_edited_positions_error(moved)
        with self._database.signals(writing=False) as signals_connection:
            board = read_boards(signals_connection, self.job)[self.job]
        return self._load_publishing_flag(state, board)

    def _write_change(self, state: JobState, change: Change) -> None:
        changed = state.changed(change)
        unfinished = (batches.c.job == self.job) & (batches.c.number > state.last_batch)
        with self._database.transaction(self.job) as connection:
            self._keep(connection, state.last_batch, change.dead_letters)
            self._update_job(connection, state.last_batch, origin=asdict(changed.origin), generation=changed.generation)
            if change.generation:
                connection.execute(batches.delete().where(unfinished))
            elif change.pending_mark:
                connection.execute(batches.update().where(unfinished).values(mark=change.pending_mark))
            self._record(connection, state.last_batch, change.events)

    def plan(self, plan: Plan) -> None:
        with self._database.transaction(self.job) as connection:
            self._update_job(connection, plan.number - 1, generation=plan.generation)
            row = {"job": self.job, "number": plan.number, "generation": plan.generation, "run": self.number}
            connection.execute(
                batches.insert().values(**row, ranges=plan.ranges, mark=plan.mark, planned_at=self._database.now())
            )

    def begin(self, plan: Plan) -> Transaction:
        return SqlTransaction(self._database, self.job, self.number, self._check_on, partial(self._finish, plan))

    def _finish(self, plan: Plan, connection: Connection, outcome: Outcome) -> None:
        self._keep(connection, plan.number, add_sources(outcome.dead_letters, plan, self.replayed_letters))
        self._update_job(connection, plan.number - 1, last_batch=plan.number)
        moves = [
            {"name": self.job, "in_topic": topic, "in_partition": partition, "start": start, "end": end}
            for topic, partition, start, end in plan.ranges
        ]
        moved = connection.execute(_MOVE, moves).rowcount if moves else 0
        row = batches.update().where(batches.c.job == self.job, batches.c.number == plan.number)
        measures = {"records": outcome.records, "lag": outcome.lag, "outputs": outcome.outputs}
        finished = row.values(**measures, run=self.number, completed_at=self._database.now())
        if connection.execute(finished).rowcount != 1:
            raise self._make_failover_error()
        if moved != len(moves):
            raise self._make_edited_positions_error(plan.ranges)
        self._record(connection, plan.number, outcome.events)

    def check(self) -> None:
        with self._database.reading("AUTOCOMMIT") as connection:
            self._check_on(connection)

    def post(self, **changes: Any) -> Board:
        return self._database.post(self.job, changes, is_heartbeat=True)

    def _read_marks(self) -> Collection[PublishingMark]:
        with self._database.signals(writing=False) as connection:
            return read_marks(connection, self.job)[self.job]

    def _read_excluded(self, mark: PublishingMark) -> bytes | None:
        query = select(publishing_marks.c.excluded).filter_by(job=self.job, token=mark.token)
        with self._database.signals(writing=False) as connection:
            return connection.scalar(query) if connection else None

    def _write_mark(self, mark: PublishingMark, excluded: bytes | None) -> None:
        self._write_signals(self._upsert_mark, {"job": self.job, **mark._asdict(), "excluded": excluded})

    def _delete_marks(self, tokens: Collection[str]) -> None:
        self._write_signals(
            publishing_marks.delete().filter_by(job=self.job).where(publishing_marks.c.token.in_(tokens))
        )

    def _clear_legacy_mark(self) -> None:
        self._database.post(self.job, {"publishing": None})

    def _write_signals(self, statement: Executable, parameters: dict[str, Any] | None = None) -> None:
        with self._database.signals(writing=True) as connection:
            assert connection is not None
            connection.execute(statement, parameters)

    def prune(self, age: timedelta) -> None:
        ledger = batches.c.job == self.job
        with self._database.transaction(self.job) as connection:
            self._check_on(connection)
            cutoff = connection.execute(select(self._database.now())).scalar_one() - age
            last, pruned = connection.execute(select(jobs.c.last_batch, jobs.c.pruned_through).where(self._ours)).one()
            # The last completed batch always stays: it tells a Structured Streaming job where it is.
            newest = min(last - 1, pruned + _MOST_ROWS_PER_PRUNE)
            old = ledger, batches.c.number <= newest, batches.c.completed_at < cutoff
            if through := connection.scalar(select(func.max(batches.c.number)).where(*old)):
                connection.execute(batches.delete().where(ledger, batches.c.number <= through))
                self._update_job(connection, last, pruned_through=through)
            primary_key = key_versions.primary_key.columns
            expired_keys = (
                select(*primary_key)
                .where(key_versions.c.job == self.job.removesuffix(REPLAY_SUFFIX), key_versions.c.at < cutoff)
                .limit(_MOST_ROWS_PER_PRUNE)
                # Another job's open batch may hold a row, and is then about to renew it.
                .with_for_update(skip_locked=True)
            )
            connection.execute(key_versions.delete().where(tuple_(*primary_key).in_(expired_keys)))

    def _delete_job(self) -> None:
        with self._database.transaction(self.job) as connection:
            self._check_on(connection)
            for table in (positions, batches, runs, events, dead_letters, key_versions, jobs):
                connection.execute(table.delete().where(table.c.job == self.job))
        for table in (signals, publishing_marks):
            self._write_signals(table.delete().where(table.c.job == self.job))

    def end(self, clean: bool, reason: str) -> None:
        ours = runs.update().where(runs.c.job == self.job, runs.c.token == self._token)
        with self._database.transaction(self.job) as connection:
            connection.execute(ours.values(clean=clean, reason=reason, ended_at=self._database.now()))

    def _check_on(self, connection: Connection) -> None:
        if not connection.scalar(self._is_ours, execution_options=self._database.qualified):
            raise self.fenced()

    def _update_job(self, connection: Connection, after_batch: int, **values: object) -> None:
        expected = jobs.update().where(self._ours, jobs.c.last_batch == after_batch)
        if connection.execute(expected.values(**values)).rowcount != 1:
            self._check_on(connection)
            last_batch = connection.execute(select(jobs.c.last_batch).where(self._ours)).scalar_one()
            if last_batch < after_batch:
                raise self._make_failover_error()
            raise StoreError(
                f"The store has job {self.job!r} at batch {last_batch}, but this run expects {after_batch}, so "
                "something else has written offsets_jobs. Run `python -m offsets verify` before restarting the job."
            )

    def _make_failover_error(self) -> UnavailableError:
        """Output tables fall back together with the store, so the run can reload its state and continue."""
        return UnavailableError(f"The store lacks the last writes of job {self.job!r}, as after a failover.")

    def _make_edited_positions_error(self, ranges: Sequence[Range]) -> StoreError:
        return StoreError(
            f"The positions of job {self.job!r} were edited under its unfinished batch, which reads "
            f"{listed(ranges)}. Put them back to the starts of these ranges."
        )

    def _keep(self, connection: Connection, batch_number: int, letters: Sequence[DeadLetter]) -> None:
        if not letters:
            return
        # A job and the replay of its dead letters both add to one list, in turn.
        owner = self.job if self.replayed_letters is None else self.job.removesuffix(REPLAY_SUFFIX)
        connection.execute(select(jobs.c.job).where(jobs.c.job == owner).with_for_update())
        shared = {"job": owner, "batch": batch_number, "at": connection.scalar(select(self._database.now()))}
        rows = [
            {**vars(letter), **shared, "number": number, "headers": msgspec.to_builtins(letter.headers)}
            for number, letter in enumerate(letters, next_number(connection, dead_letters, owner))
        ]
        insert_letter_rows(connection, rows)

    def _record(self, connection: Connection, after_batch: int, happened: Sequence[Event]) -> None:
        if not happened:
            return
        insert = self._database.insert(positions)
        upsert = insert.on_conflict_do_update(
            index_elements=list(positions.primary_key), set_={"next_offset": insert.excluded.next_offset}
        )
        for event in happened:
            row = {"job": self.job, "after_batch": after_batch, "kind": event.kind, "message": event.message}
            row |= {"number": next_number(connection, events, self.job), "positions": nest(event.positions)}
            connection.execute(events.insert().values(**row, at=self._database.now()))
            if rows := [{"job": self.job, **at._asdict(), "next_offset": to} for at, to in event.positions.items()]:
                connection.execute(upsert, rows)
