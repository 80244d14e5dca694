"""Runs a handler with no broker."""

from __future__ import annotations

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import msgspec
import pyarrow as pa
from sqlalchemy import Connection, inspect

from offsets.batch import Batch, Handler, call_handler
from offsets.dead_letters import DeadLetters, FloodGuard
from offsets.engines import Records
from offsets.engines.arrow import ArrowRecords
from offsets.kafka.columns import RAW_RECORD
from offsets.model import DeadLetter, Plan, Range
from offsets.sinks.frames import without_added_columns
from offsets.sinks.table import open_table
from offsets.stores.sql import SqlStore
from offsets.stores.sql.schema import key_versions
from offsets.stores.sql.transaction import SqlTransaction

Rows = list[dict[str, Any]]


@dataclass
class Written:
    """What a handler wrote, as lists of dicts."""

    tables: dict[str, Rows] = field(default_factory=lambda: defaultdict(list))
    topics: dict[str, Rows] = field(default_factory=lambda: defaultdict(list))
    # For files and Delta.
    paths: dict[str, Rows] = field(default_factory=lambda: defaultdict(list))
    dead_letters: list[DeadLetter] = field(default_factory=list)


class _Recorder:
    """Stands in for the sinks outside the database."""

    def __init__(self, written: Written) -> None:
        self._written = written
        self.spare_columns: dict[str, set[str]] = {}

    def produce(self, messages: pa.Table, _: object) -> None:
        for row in without_added_columns(messages).to_pylist():
            self._written.topics[row.pop("topic")].append(row)

    def write_files(self, rows: pa.Table, path: str, options: Any) -> None:
        options.check(rows)
        self._written.paths[path] += without_added_columns(rows).to_pylist()

    write_delta = write_files


class _TestBatch(Batch):
    """Where the database has no such table, the rows are noted as they were given."""

    written: Written
    touched: set[str]
    # Whether every table must exist.
    strict: bool

    def append(self, frame: Any, table: str, **options: Any) -> None:
        if self._exists_or_note(frame, table):
            super().append(frame, table, **options)

    def upsert(self, frame: Any, table: str, **options: Any) -> None:
        if self._exists_or_note(frame, table):
            super().upsert(frame, table, **options)

    def _exists_or_note(self, frame: Any, table: str) -> bool:
        if self.strict:
            self.touched.add(table)
            return True
        with self._call():
            self.written.tables[table] += without_added_columns(self._collect_output(frame)).to_pylist()
        return False


def run_batch(
    handler: Handler,
    records: Iterable[Any],
    *,
    engine: Any = "arrow",
    topic: str = "test",
    setup: str | Sequence[str] = (),
    store: Any = None,
) -> Written:
    """Call `handler` with one batch of `records`, and return what it wrote. Nothing is kept.

    A record is a value or a `(key, value)` tuple, of bytes, text, None, or anything that JSON can hold.
    The SQL statements of `setup` run first, in an empty SQLite database, or in `store` inside a transaction
    that is rolled back. With either, a table's entry is its content afterwards; with neither, the rows passed.
    """
    with ExitStack() as stack:
        url = store or f"sqlite:///{os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), 'test.db')}"
        database = stack.enter_context(closing(SqlStore(url))).database
        read = stack.enter_context(closing(_records(records, topic, engine)))
        letters = DeadLetters("test", read, FloodGuard(1))

        def create_batch() -> Batch:
            transaction = SqlTransaction(database, "test", 0, lambda _: None, lambda *_: None)
            stack.callback(transaction.close)
            written = Written()
            outputs: Any = _Recorder(written)
            plan = Plan("test", "test", 1, read.ranges)
            batch = _TestBatch(plan, read, transaction, outputs, letters, lambda _: nullcontext())
            batch.written, batch.strict = written, bool(store or setup)
            batch.touched = _create_tables(transaction.connection, [setup] if isinstance(setup, str) else setup)
            return batch

        batch: Any = stack.enter_context(call_handler(handler, create_batch))
        written = batch.written
        written.tables |= {name: _content(batch._transaction.connection, name) for name in batch.touched}
        return Written(dict(written.tables), dict(written.topics), dict(written.paths), letters.collect())


def _create_tables(connection: Connection, statements: Sequence[str]) -> set[str]:
    """Returns the names of those that `statements` create."""
    key_versions.create(connection, checkfirst=True)
    before = set(inspect(connection).get_table_names())
    for statement in statements:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    return set(inspect(connection).get_table_names()) - before


def _content(connection: Connection, table: str) -> Rows:
    query = f"SELECT * FROM {open_table(connection, table).name}"
    return [
        dict(row) for row in connection.exec_driver_sql(query, execution_options={"no_parameters": True}).mappings()
    ]


def _as_bytes(value: Any) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    return value.encode() if isinstance(value, str) else msgspec.json.encode(value)


def _records(given: Iterable[Any], topic: str, engine: Any) -> Records:
    pairs = [each if isinstance(each, tuple) else (None, each) for each in given]
    shared = {"topic": topic, "partition": 0, "timestamp": int(time.time() * 1000), "timestampType": 0}
    rows = [
        {"key": _as_bytes(key), "value": _as_bytes(value), "offset": offset, **shared}
        for offset, (key, value) in enumerate(pairs)
    ]
    ranges, raw = (Range(topic, 0, 0, len(rows)),), pa.Table.from_pylist(rows, RAW_RECORD)
    if engine == "arrow":
        return ArrowRecords(ranges, raw)
    from offsets.engines.session import session_for
    from offsets.engines.spark import DriverRecords

    return DriverRecords(ranges, raw, session_for(engine, "test"), tasks=1)
