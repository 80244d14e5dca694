"""Turns the frames of a batch into what a Delta table accepts, and finds the rows that it would refuse."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import Indices, Mask, find_last_rows
from offsets.errors import ConfigError
from offsets.extras import require
from offsets.model import listed
from offsets.sinks.conversion import cast_columns, concatenate_frames, convert_column, map_leaf_types, replace_view_type
from offsets.sinks.file_formats import MAX_FILE_NAME_BYTES, NULL_PARTITION, require_four_digit_years
from offsets.sinks.frames import get_coordinate_names, refused_row, without_added_columns
from offsets.sinks.reducing import KeyedChanges, group_numbers

# In the source of a merge: the index of the row's entry in `MergeSource.assignments`, or `DELETE_ACTION`.
ACTION_COLUMN = "offsets_action"
DELETE_ACTION = -1
_ROW_INDEX_COLUMN = "offsets_row_index"
_CONSTRAINT_PREFIX = "delta.constraints."
_GENERATION_EXPRESSION = b"delta.generationExpression"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def get_written_columns(rows: pa.Table, changes: KeyedChanges | None) -> list[str]:
    return [name for name in without_added_columns(rows).column_names if not changes or name != changes.delete_when]


def _is_generated(field: pa.Field) -> bool:
    return _GENERATION_EXPRESSION in (field.metadata or {})


def _number_keys(rows: pa.Table, changes: KeyedChanges) -> Indices:
    """To Delta, -0.0 and 0.0 are one key."""
    keys = {
        name: pc.add(rows[name], 0.0) if pa.types.is_floating(rows[name].type) else rows[name] for name in changes.key
    }
    return group_numbers(pa.table(keys), changes.key)


def _find_arrival_order(rows: pa.Table, groups: Indices) -> Indices:
    """Each frame is in order already. Across frames, the rows of a key go by offset if they are of one partition."""
    names = get_coordinate_names(rows)
    if "offset" not in names:
        return np.arange(len(rows))
    offsets = rows[names.pop("offset")].cast(pa.int64()).fill_null(-1).to_numpy()
    partitions = group_numbers(rows, list(names.values())) if names else np.zeros_like(groups)
    is_incomparable = (partitions != partitions[find_last_rows(groups, np.ones(len(rows), bool))][groups]) | (
        offsets < 0
    )
    return np.argsort(np.where(np.isin(groups, groups[is_incomparable]), 0, offsets), kind="stable")


@dataclass(frozen=True)
class MergeSource:
    """One row for each key."""

    rows: pa.Table
    # For each action, the columns that it sets.
    assignments: list[list[str]]


class DeltaRules:
    """The types and constraints of one version of a table."""

    def __init__(self, table: Any, name: str) -> None:
        self._name, metadata = name, table.metadata()
        self._schema = pa.schema(table.schema().to_arrow())
        self._partition_columns, self._properties = metadata.partition_columns, metadata.configuration
        self._table, self._constraints = table, list(self._list_constraints())
        self._delta = require("deltalake", "delta")
        self._limits_file_names = table.table_uri.startswith(("/", "file:", "hdfs:", "viewfs:"))

    def build_append_rows(self, parts: list[pa.Table]) -> pa.Table:
        frames = [self._fill_omitted_columns(self._cast_frame(part, None), None) for part in parts]
        for frame in frames:
            self._check_rows(frame, None)
        return pa.concat_tables(map(without_added_columns, frames), promote_options="default")

    def build_merge_source(self, parts: list[pa.Table], changes: KeyedChanges) -> MergeSource:
        """Each row is checked, even if a later one overwrites it."""
        parts = [self._cast_frame(part, changes) for part in parts]
        for part in parts:
            self._check_rows(part.filter(~changes.find_deletes(part)), changes)
        rows = concatenate_frames(parts, self._name)
        order = _find_arrival_order(rows, _number_keys(rows, changes))
        rows, part_indices = rows.take(order), np.repeat(range(len(parts)), [len(part) for part in parts])[order]
        groups, is_delete = _number_keys(rows, changes), changes.find_deletes(rows)
        # An update keeps the stored value of an omitted column, but an insert stores null there.
        omitted = [field for part in parts for field in self._get_omitted_fields(part, changes)]
        if omitted and (self._constraints or not all(field.nullable for field in omitted)):
            inserts = rows.filter(self._find_inserts(rows.select(changes.key), groups, is_delete))
            self._check_rows(self._fill_omitted_columns(inserts, changes), changes)
        has_column = {
            name: np.array([name in get_written_columns(part, changes) for part in parts])[part_indices]
            for name in self._schema.names
        }
        return self._reduce_changes(rows, changes.key, groups, is_delete, has_column)

    def _cast_frame(self, rows: pa.Table, changes: KeyedChanges | None) -> pa.Table:
        """The columns that `json` added stay, to name a refused record."""
        columns = get_written_columns(rows, changes)
        if unknown := sorted({*columns, *(changes.key if changes else ())} - set(self._schema.names)):
            raise ConfigError(f"{self._name} has no column {listed(unknown)}. Add it, or drop it from the frame.")
        if changes and (is_delete := changes.find_deletes(rows)).any():
            # Only the key of a delete is used, so its other values need not fit.
            indices = pa.array(np.arange(len(rows)), mask=is_delete)
            for name in set(columns) - set(changes.key):
                values = rows[name].cast(map_leaf_types(rows[name].type, replace_view_type)).take(indices)
                rows = rows.set_column(rows.schema.get_field_index(name), name, values)
        return cast_columns(rows, pa.schema(map(self._schema.field, columns)), self._name)

    def _get_omitted_fields(self, rows: pa.Table, changes: KeyedChanges | None) -> list[pa.Field]:
        columns = get_written_columns(rows, changes)
        return [field for field in self._schema if field.name not in columns and not _is_generated(field)]

    def _fill_omitted_columns(self, rows: pa.Table, changes: KeyedChanges | None) -> pa.Table:
        for field in self._get_omitted_fields(rows, changes):
            rows = rows.append_column(field.name, pa.nulls(len(rows), field.type))
        return rows

    def _check_rows(self, rows: pa.Table, changes: KeyedChanges | None) -> None:
        if len(rows):
            columns = get_written_columns(rows, changes)
            self._check_nulls(rows, columns)
            self._check_partition_values(rows, columns)
            self._check_constraints(rows, columns)

    def _check_nulls(self, rows: pa.Table, columns: list[str]) -> None:
        for name in columns:
            if rows[name].null_count and not self._schema.field(name).nullable:
                row = pc.index(rows[name].is_null(), True).as_py()
                raise refused_row(rows, row, f"has no value for the non-null column {name} of {self._name}")

    def _check_partition_values(self, rows: pa.Table, columns: list[str]) -> None:
        for name in set(self._partition_columns) & set(columns):

            def check_values(values: pa.Array, name: str = name) -> pa.Array:
                for text in require_four_digit_years(values.unique().drop_null()).cast(pa.string()).to_pylist():
                    if text in ("", NULL_PARTITION) or pa.types.is_binary(values.type):
                        raise ValueError("the value would read back as another")
                    # delta-rs writes a float without an exponent.
                    text = np.format_float_positional(float(text)) if pa.types.is_floating(values.type) else text
                    if self._limits_file_names and len(f"{quote(name, '')}={quote(text, '')}") > MAX_FILE_NAME_BYTES:
                        raise ValueError("the directory name is too long")
                return values

            convert_column(
                rows,
                name,
                check_values,
                f"cannot be a partition value of {self._name}, being empty, binary, too long, outside the years "
                f"1 to 9999 or the text {NULL_PARTITION}",
            )

    def _list_constraints(self) -> Iterator[tuple[str, str]]:
        """The name and the SQL predicate of each."""
        for key, predicate in self._properties.items():
            if key.startswith(_CONSTRAINT_PREFIX):
                yield f"constraint {key.removeprefix(_CONSTRAINT_PREFIX)}", predicate
        for field in self._schema:
            metadata = field.metadata or {}
            if invariant := metadata.get(b"delta.invariants"):
                yield f"invariant of the column {field.name}", json.loads(invariant)["expression"]["expression"]
            if expression := metadata.get(_GENERATION_EXPRESSION):
                predicate = f"{quote_identifier(field.name)} IS NOT DISTINCT FROM ({expression.decode()})"
                yield f"generation expression of the column {field.name}", predicate

    def _check_constraints(self, rows: pa.Table, columns: list[str]) -> None:
        if not self._constraints:
            return
        with self._open_query_session(rows.select(columns)) as session:
            for description, predicate in self._constraints:
                try:
                    result = session.execute(
                        f"SELECT min({_ROW_INDEX_COLUMN}) FROM batch WHERE ({predicate}) IS NOT TRUE"
                    )
                except self._delta.exceptions.DeltaError:
                    # The predicate names a column that the frame omits. The commit still enforces it.
                    continue
                if (row := pa.table(result.read_all())[0][0].as_py()) is not None:
                    raise refused_row(rows, row, f"violates the {description} of {self._name}")

    def _find_inserts(self, keys: pa.Table, groups: Indices, is_delete: Mask) -> Mask:
        """For each row, whether it writes a key that is absent after the rows before it."""
        same_key = " AND ".join(f"batch.{name} = stored.{name}" for name in map(quote_identifier, keys.column_names))
        with self._open_query_session(keys) as session:
            result = session.execute(f"SELECT {_ROW_INDEX_COLUMN} FROM batch LEFT ANTI JOIN stored ON {same_key}")
            is_absent = np.isin(np.arange(len(keys)), pa.table(result.read_all())[0])
        order = np.argsort(groups, kind="stable")
        has_previous = groups[order[1:]] == groups[order[:-1]]
        is_absent[order[1:][has_previous]] = is_delete[order[:-1][has_previous]]
        return is_absent & ~is_delete

    @contextmanager
    def _open_query_session(self, rows: pa.Table) -> Iterator[Any]:
        """SQL on `rows` as "batch" and the table as "stored". delta-rs queries only tables, so `rows` become one."""
        with tempfile.TemporaryDirectory(prefix="offsets-") as scratch:
            self._delta.write_deltalake(scratch, rows.append_column(_ROW_INDEX_COLUMN, [np.arange(len(rows))]))
            batch = self._delta.DeltaTable(scratch)
            yield self._delta.QueryBuilder().register("batch", batch).register("stored", self._table)

    def _reduce_changes(
        self, rows: pa.Table, key: tuple[str, ...], groups: Indices, is_delete: Mask, has_column: dict[str, Mask]
    ) -> MergeSource:
        """The net effect of applying `rows` one by one."""
        last_row, last_delete = find_last_rows(groups, np.ones(len(rows), bool)), find_last_rows(groups, is_delete)
        columns = {name: rows[name].take(last_row) for name in key}
        is_assigned = {name: np.ones(len(last_row), bool) for name in key}
        for field in self._schema:
            if field.name in key:
                continue
            last_write = find_last_rows(groups, has_column[field.name])
            has_value = last_write > last_delete
            # After a delete, an omitted column does not keep its stored value.
            is_reset = (last_delete >= 0) & (last_row > last_delete) & (not _is_generated(field))
            if has_value.any() or is_reset.any():
                values = rows[field.name] if field.name in rows.column_names else pa.nulls(0, field.type)
                columns[field.name] = values.take(pa.array(last_write, mask=~has_value))
                is_assigned[field.name] = has_value | is_reset
        actions = group_numbers(pa.table(is_assigned), list(is_assigned))
        assignments = [
            [name for name, flags in is_assigned.items() if flags[row]]
            for row in np.unique(actions, return_index=True)[1]
        ]
        columns[ACTION_COLUMN] = np.where(last_row == last_delete, DELETE_ACTION, actions)
        return MergeSource(pa.table(columns), assignments)
