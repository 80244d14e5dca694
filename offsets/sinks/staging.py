"""Large appends on a cluster: executors COPY into a staging table, and the driver moves the rows over.

Each task attempt tags its rows, and only the attempts that Spark accepted are moved, so retried and
speculative tasks are harmless. Whatever goes wrong here, the caller can still write through the driver,
which also names a record that does not fit.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from sqlalchemy import URL, Connection, NullPool, create_engine, exc, text

from offsets.errors import OffsetsError
from offsets.model import new_token
from offsets.sinks.columns import match_columns
from offsets.sinks.table import Table, open_table, quoted
from offsets.stores.sql.database import Database

log = logging.getLogger("offsets")

_TAGS = ("offsets_attempt", "offsets_row")
_LEFT_OVER = text(
    "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND starts_with(relname, :prefix) "
    "AND pg_table_is_visible(oid) AND split_part(relname, '_', 4)::int <= :run"
)


def _copy_on_executor(url: URL, staging: str, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    from pyspark import TaskContext

    task, written = TaskContext.get(), 0
    assert task is not None
    with create_engine(url, poolclass=NullPool, connect_args={"prepare_threshold": None}).begin() as connection:
        table = open_table(connection, staging)
        for batch in batches:
            rows = pa.table(batch).append_column(_TAGS[0], pa.repeat(task.taskAttemptId(), len(batch)))
            first = (task.partitionId() << 40) + written
            table.append(rows.append_column(_TAGS[1], pa.array(np.arange(first, first + len(batch)))))
            written += len(batch)
    yield pa.record_batch({"attempt": [task.taskAttemptId()], "written": [written]})


class Staging:
    """The staging tables of one batch."""

    def __init__(self, database: Database, job: str, run: int) -> None:
        self._database, self._run = database, run
        self._prefix = f"offsets_staging_{hashlib.sha256(job.encode()).hexdigest()[:12]}_"

    def append(self, frame: Any, target: Table) -> bool:
        """False if nothing was written, and the driver should do it."""
        matched = match_columns(frame.columns, target.columns, target.name)
        staging = f"{self._prefix}{self._run}_{new_token()}"
        columns = [f"{quoted(column.name)} {column.declared}" for column in matched.values()]
        names = ", ".join(quoted(column.name) for column in matched.values())
        try:
            with self._database.reading("AUTOCOMMIT") as own:
                _execute(
                    own, f"CREATE UNLOGGED TABLE {staging} ({', '.join(columns)}, {' bigint, '.join(_TAGS)} bigint)"
                )
            chosen = frame.select(*(f"`{name.replace('`', '``')}`" for name in matched))
            copy = partial(_copy_on_executor, self._database.engine.url, staging)
            accepted = chosen.mapInArrow(copy, "attempt long, written long").collect()
            attempts = ", ".join(str(row.attempt) for row in accepted) or "NULL"
            with target.connection.begin_nested():
                moved = _execute(
                    target.connection,
                    f"INSERT INTO {target.name} ({names}) {target.overriding} SELECT {names} FROM {staging} "
                    f"WHERE {_TAGS[0]} IN ({attempts}) ORDER BY {_TAGS[1]}",
                )
                # A crash of the server empties an unlogged table.
                if moved != sum(row.written for row in accepted):
                    raise OffsetsError("the staging table lost rows")
        except Exception as error:
            log.warning("Executors could not write %s (%s), so the driver will.", target.name, type(error).__name__)
            return False
        return True

    def close(self) -> None:
        """Drop this batch's tables, and those that earlier batches and runs left."""
        with suppress(OffsetsError), self._database.reading() as own:
            for name in own.scalars(_LEFT_OVER, {"prefix": self._prefix, "run": self._run}).all():
                # A task that Spark has given up on may still hold the table.
                with suppress(exc.OperationalError), own.begin_nested():
                    _execute(own, f"SET LOCAL lock_timeout = 100; DROP TABLE IF EXISTS {name}")
            own.commit()


def _execute(connection: Connection, statement: str) -> int:
    return connection.exec_driver_sql(statement, execution_options={"no_parameters": True}).rowcount
