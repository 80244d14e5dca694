"""Reads the tables into values."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, Table, func, select, true

from offsets.model import (
    Board,
    DeadLetter,
    Event,
    JobState,
    LedgerRow,
    Origin,
    Partition,
    Plan,
    Ranges,
    RunRecord,
    as_ranges,
    flatten,
)
from offsets.stores.contract import NO_RECORDED_END
from offsets.stores.marks import PublishingMark
from offsets.stores.sql.schema import batches, dead_letters, jobs, positions, publishing_marks, signals


def of_job(table: Table, job: str | None) -> ColumnElement[bool]:
    return true() if job is None else table.c.job == job


def next_number(connection: Connection, table: Table, job: str) -> int:
    last = connection.scalar(select(func.max(table.c.number)).where(table.c.job == job))
    return 0 if last is None else int(last) + 1


def read_states(connection: Connection, job: str | None) -> list[JobState]:
    stored: dict[str, dict[Partition, int]] = defaultdict(dict)
    for name, topic, partition, offset in connection.execute(select(positions).where(of_job(positions, job))).all():
        stored[name][Partition(topic, partition)] = offset

    def of_batch(after_last: int, column: ColumnElement[Any]) -> ColumnElement[Any]:
        row = (batches.c.job == jobs.c.job) & (batches.c.number == jobs.c.last_batch + after_last)
        return select(column).where(row).scalar_subquery()

    more = of_batch(1, batches.c.ranges), of_batch(1, batches.c.mark), of_batch(0, batches.c.mark)
    found = select(jobs.c.job, jobs.c.generation, jobs.c.origin, jobs.c.last_batch, *more).where(of_job(jobs, job))
    return [
        JobState(
            name,
            generation,
            Origin.from_json(origin),
            stored[name],
            last,
            None if planned is None else Plan(name, generation, last + 1, as_ranges(planned), mark),
            last_mark,
        )
        for name, generation, origin, last, planned, mark, last_mark in connection.execute(found.order_by(jobs.c.job))
    ]


def read_boards(connection: Connection | None, job: str | None) -> dict[str, Board]:
    """By job, with a default for each job. `connection` is from `Database.signals`."""
    rows = connection.execute(select(signals).where(of_job(signals, job))).all() if connection else []
    return defaultdict(Board, {row.job: as_board(row) for row in rows})


def read_marks(connection: Connection | None, job: str | None) -> dict[str, list[PublishingMark]]:
    """By job, with a default for each job. `connection` is from `Database.signals`."""
    query = select(*publishing_marks.c["job", "token", "run", "batch_id"]).where(of_job(publishing_marks, job))
    marks = defaultdict(list)
    for name, *fields in connection.execute(query).all() if connection else []:
        marks[name].append(PublishingMark(*fields))
    return marks


def as_batch(row: Row[Any]) -> LedgerRow:
    ranges, times = as_ranges(getattr(row, "ranges", ())), (row.planned_at, row.completed_at)
    return LedgerRow(row.number, row.generation, row.run, ranges, row.records, *times, row.lag, row.outputs or ())


def as_board(row: Row[Any]) -> Board:
    return Board(*row[1:])


def as_dead_letter(row: Row[Any]) -> DeadLetter:
    values: dict[str, Any] = dict(zip(dead_letters.c.keys()[1:], row[1:], strict=True))
    values["headers"] = msgspec.convert(row.headers, list[tuple[str, bytes | None]] | None)
    values["source_ranges"] = msgspec.convert(row.source_ranges, Ranges | None)
    return DeadLetter(**values)


def as_event(row: Row[Any]) -> Event:
    return Event(row.kind, row.message, flatten(row.positions), row.after_batch, row.at)


def as_run(row: Row[Any]) -> RunRecord:
    reason = row.reason or NO_RECORDED_END
    return RunRecord(row.number, row.driver, row.started_at, row.ended_at, row.clean, reason)
