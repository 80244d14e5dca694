"""Remembers the `latest_by` versions that a table cannot: those of deleted keys, and all if it lacks the columns.

A row of `offsets_key_versions` holds the entries of the keys with one hash, as a MessagePack list of
`[key..., version..., is_delete]`.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from sqlalchemy import BigInteger, any_, bindparam, literal_column, select, text, true
from sqlalchemy.dialects.postgresql import ARRAY

from offsets.arrays import Indices, Mask, as_mask, find_last_rows, find_running_maxima, get_storage
from offsets.sinks.columns import ANY_DECIMAL, Column, sql_type
from offsets.sinks.comparing import find_key_numbers, find_ranks
from offsets.sinks.table import IS_DELETE, Table
from offsets.stores.sql.database import Database
from offsets.stores.sql.schema import key_versions

_BUCKETS_PER_QUERY = 20_000


class KeyVersions:
    """With `is_stored`, the table holds the version of each key that it has."""

    def __init__(
        self,
        database: Database,
        job: str,
        table: Table,
        key: Sequence[Column],
        version: Sequence[Column],
        is_stored: bool,
    ) -> None:
        self._database, self._job, self._table = database, job, table
        self._key, self._version, self._is_stored = key, version, is_stored
        self._columns = [*key, *version, IS_DELETE]
        # Entries are comparable only under the same columns and kinds of type.
        layout = [[[column.name, _describe_type(column)] for column in columns] for columns in (key, version)]
        self._scope = msgspec.json.encode([table.full_name, *layout]).decode()

    def judge_rows(self, rows: pa.Table) -> tuple[Mask, Mask]:
        """For rows in arrival order: which are older than a delete before them, and which than any version here.

        The newest versions are stored with the batch.
        """
        if self._is_stored and not as_mask(rows[IS_DELETE.name]).any() and not self._has_entries():
            return np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        rows = pa.table({column.name: _normalize_values(rows[column.name], column) for column in self._columns})
        buckets = self._find_buckets(rows)
        entries, entry_buckets = self._fetch_entries(np.unique(buckets).tolist(), rows.schema)
        history, buckets = pa.concat_tables([entries, rows]), np.append(entry_buckets, buckets)
        groups = find_key_numbers(self._table, self._key, history)
        ranks = find_ranks(self._table, self._version, history) + 1
        is_delete = as_mask(history[IS_DELETE.name])
        is_discarded = ranks < find_running_maxima(ranks * is_delete, groups)
        is_stale = ranks < find_running_maxima(ranks, groups)
        newest = [find_last_rows(groups, is_delete & ~is_discarded)]
        if not self._is_stored:
            newest.append(find_last_rows(groups, ~is_stale))
        kept = np.setdiff1d(np.concatenate(newest), [-1])
        changed = kept[np.isin(buckets[kept], buckets[kept[kept >= len(entries)]])]
        self._store_entries(history.take(changed), buckets[changed])
        return is_discarded[len(entries) :], is_stale[len(entries) :]

    def _execute_statement(self, statement: Any, parameters: Any = None) -> Any:
        return self._table.connection.execute(statement, parameters, execution_options=self._database.qualified)

    def _has_entries(self) -> bool:
        query = select(key_versions.c.bucket).where(key_versions.c.scope == self._scope).limit(1)
        return self._execute_statement(query).first() is not None

    def _find_buckets(self, rows: pa.Table) -> Indices:
        groups = find_key_numbers(self._table, self._key, rows)
        keys = rows.take(np.unique(groups, return_index=True)[1])
        inputs = [
            _to_plain(keys[column.name])
            if column.equals_as_arrow
            else self._table.get_hash_inputs(column, keys[column.name].combine_chunks())
            for column in self._key
        ]
        digests = (hashlib.blake2b(msgspec.msgpack.encode(key), digest_size=8) for key in zip(*inputs, strict=True))
        return np.asarray(np.frombuffer(b"".join(digest.digest() for digest in digests), "<i8")[groups])

    def _fetch_entries(self, buckets: list[int], schema: pa.Schema) -> tuple[pa.Table, Indices]:
        bucket = key_versions.c.bucket
        if self._table.has_arrays:
            is_requested = bucket == any_(bindparam("buckets", type_=ARRAY(BigInteger)))
        else:
            is_requested = bucket.in_(bindparam("buckets", expanding=True))
        query = select(bucket, key_versions.c.entries).where(key_versions.c.scope == self._scope, is_requested)
        found = [
            (row.bucket, entry)
            for start in range(0, len(buckets), _BUCKETS_PER_QUERY)
            for row in self._execute_statement(query, {"buckets": buckets[start : start + _BUCKETS_PER_QUERY]})
            for entry in msgspec.msgpack.decode(row.entries)
        ]
        columns = [_from_plain([entry[index] for _, entry in found], field.type) for index, field in enumerate(schema)]
        return pa.table(columns, schema=schema), np.array([bucket for bucket, _ in found], np.int64)

    def _store_entries(self, entries: pa.Table, buckets: Indices) -> None:
        by_bucket = defaultdict(list)
        for bucket, *entry in zip(buckets.tolist(), *map(_to_plain, entries.columns), strict=True):
            by_bucket[bucket].append(entry)
        if not by_bucket:
            return
        columns = [Column("bucket", "bigint", pa.int64()), Column("entries", "bytea", pa.binary())]
        encoded = pa.array(map(msgspec.msgpack.encode, by_bucket.values()), pa.binary())
        source = self._table.load_temporary(columns, pa.table({"bucket": list(by_bucket), "entries": encoded}))
        values: Any = select(
            bindparam("scope", self._scope),
            literal_column("bucket"),
            bindparam("job", self._job),
            literal_column("entries"),
            self._database.now(),
        )
        # SQLite needs a WHERE to tell ON CONFLICT from a join.
        rows = values.select_from(text(source.name)).where(true())
        insert = self._database.insert(key_versions).from_select(["scope", "bucket", "job", "entries", "at"], rows)
        changes = {name: insert.excluded[name] for name in ("job", "entries", "at")}
        self._execute_statement(
            insert.on_conflict_do_update(index_elements=list(key_versions.primary_key), set_=changes)
        )


def _describe_type(column: Column) -> str:
    """The same for types that hold the same values, such as integers of any width."""
    if column.kind is None or pa.types.is_temporal(column.kind):
        return str(column.kind or column.base_type)
    return sql_type(column.kind)


def _normalize_values(values: pa.ChunkedArray, column: Column) -> pa.ChunkedArray:
    """An unconstrained numeric is fitted to whatever holds the frame's values."""
    return values.cast(pa.string()) if column.kind == ANY_DECIMAL else values


def _get_plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    return pa.string() if pa.types.is_decimal(kind) else getattr(kind, "storage_type", kind)


def _to_plain(values: pa.ChunkedArray) -> list[Any]:
    return list(get_storage(values.combine_chunks()).cast(_get_plain_type(values.type)).to_pylist())


def _from_plain(values: list[Any], kind: pa.DataType) -> pa.Array:
    return pa.array(values, _get_plain_type(kind)).cast(kind)
