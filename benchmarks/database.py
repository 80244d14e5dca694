"""The output tables: preparing them, watching them fill, and checking what they hold."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from benchmarks.workloads import Workload

SERVER_SETTINGS = {
    # Rows are timed afterwards, by their commit, so that nothing has to count them during a run.
    "track_commit_timestamp": "on",
    "max_prepared_transactions": 32,
    # Neither a checkpoint nor a vacuum may fall on one contender and spare the next.
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    "autovacuum": "off",
}
_STILL_SECONDS = 5
_COMMITTED_AT = "extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8"


@dataclass(frozen=True)
class Contents:
    rows: int
    distinct_ids: int
    checksum: int


@dataclass(frozen=True)
class Commit:
    at: float
    rows: int


class Database:
    def __init__(self, url: str) -> None:
        self.url = url
        # Prepared plans would outlive the tables they read.
        self.connection = psycopg.connect(url, autocommit=True, prepare_threshold=None)
        self.connection.execute("SET work_mem = '512MB'; SET jit = off")

    def close(self) -> None:
        self.connection.close()

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(query).fetchall()

    def value(self, query: str) -> Any:
        return self.rows(query)[0][0]

    def reset(self, workload: Workload, extra_columns: tuple[str, ...]) -> None:
        """Leave empty tables, and no dirty page from the run before."""
        for (name,) in self.rows("SELECT gid FROM pg_prepared_xacts"):
            self.connection.execute(sql.SQL("ROLLBACK PREPARED {}").format(name))
        columns = [*(f'"{field.name}" {field.sql_type}' for field in workload.fields), *extra_columns]
        for table in workload.tables:
            self.connection.execute(f"DROP TABLE IF EXISTS {table}")
            self.connection.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        self.connection.execute("CHECKPOINT")

    def json_values(self, workload: Workload, count: int) -> Iterator[bytes]:
        # No generated value holds a character that COPY would escape.
        for line in self._copy(f"(SELECT row_to_json(r) FROM ({workload.rows(count)}) AS r) TO STDOUT"):
            yield line[:-1]

    def export_binary(self, workload: Workload, count: int, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._copy(f"({workload.rows(count)}) TO STDOUT (FORMAT binary)"))

    def _copy(self, statement: str) -> Iterator[bytes]:
        with self.connection.cursor().copy(f"COPY {statement}") as copy:
            yield from map(bytes, copy)

    def contents(self, workload: Workload, source: str) -> Contents:
        """`source` is a table or a query in brackets."""
        checksum = f"coalesce(sum(hash_record_extended(ROW({workload.columns}), 0)), 0)"
        (row,) = self.rows(f"SELECT count(*), count(DISTINCT id), {checksum} FROM {source} AS source")
        return Contents(*map(int, row))

    def commits(self, tables: Sequence[str]) -> list[Commit]:
        """The transactions that filled `tables`, in order."""
        counts = " UNION ALL ".join(
            f"SELECT {_COMMITTED_AT} AS at, count(*) FROM {table} GROUP BY xmin" for table in tables
        )
        rows = self.rows(f"SELECT at, sum(count)::int8 FROM ({counts}) AS counts GROUP BY at ORDER BY at")
        return [Commit(*row) for row in rows]

    def commit_times(self, table: str) -> dict[int, float]:
        """When each id was committed."""
        return dict(self.rows(f"SELECT id, {_COMMITTED_AT} FROM {table}"))

    def has_id_from(self, table: str, first: int) -> bool:
        return bool(self.value(f"SELECT EXISTS (SELECT FROM {table} WHERE id >= {first})"))

    def is_being_written(self, table: str) -> bool:
        # A prepared transaction keeps its locks, but has no process.
        locks = (
            f"SELECT FROM pg_locks WHERE relation = '{table}'::regclass "
            "AND mode = 'RowExclusiveLock' AND pid IS NOT NULL"
        )
        return bool(self.value(f"SELECT EXISTS ({locks})"))


class Filling:
    """Tells when a table holds `count` rows, and counts them only once its size says that it may."""

    def __init__(self, database: Database, table: str, count: int) -> None:
        self._database, self._table, self._count = database, table, count
        self._pages, self._grew_at = 0, time.monotonic()
        self._last_look = "", False
        self._full = False

    def is_full(self) -> bool:
        database, table = self._database, self._table
        ((pages, snapshot),) = database.rows(
            f"SELECT pg_relation_size('{table}') / current_setting('block_size')::int, pg_current_snapshot()::text"
        )
        if pages != self._pages:
            self._pages, self._grew_at = pages, time.monotonic()
            return self._full
        # The estimate can stay too low for good, since the first rows may be wider than the rest.
        is_still = time.monotonic() - self._grew_at > _STILL_SECONDS
        if not self._full and (snapshot, is_still) != self._last_look:
            self._last_look = snapshot, is_still
            if is_still or self._estimate() >= 0.99 * self._count:
                self._full = database.value(f"SELECT count(*) FROM {table}") >= self._count
        return self._full

    def _estimate(self) -> float:
        rows_per_page = self._database.value(
            "SELECT coalesce(max((ctid::text::point)[1]), 0) "
            f"FROM (SELECT ctid FROM {self._table} LIMIT 1000) AS first_rows"
        )
        return self._pages * float(rows_per_page)
