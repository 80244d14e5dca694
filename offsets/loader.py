"""The handler behind `offsets run`: JSON records into a table, with the types that the table has."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import reduce

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import Mask, as_mask, create_range, get_storage
from offsets.batch import Batch
from offsets.decoding import ADDED_COLUMNS, COORDINATES
from offsets.errors import ConfigError
from offsets.json_fields import FieldScanner, read_field_names
from offsets.model import Coordinates, listed
from offsets.sinks.columns import ANY_DECIMAL, AS_GIVEN, Column
from offsets.sinks.frames import ABSENT, refused_row, select_coordinates
from offsets.sinks.table import open_table
from offsets.stores import StoreArgument, open_store
from offsets.stores.sql import SqlStore

log = logging.getLogger("offsets")

_MAX_NAMES_PER_WARNING = 100


def _takes_any_scalar(column: Column) -> bool:
    return not column.is_array and column.kind in (ANY_DECIMAL, AS_GIVEN, None)


def _json_type(column: Column) -> pa.DataType:
    if _takes_any_scalar(column):
        return pa.json_()
    kind = column.kind
    if kind in (None, ANY_DECIMAL, pa.uuid()) or pa.types.is_duration(kind):
        kind = pa.string()
    return pa.list_(kind) if column.is_array and kind != pa.json_() else kind


def _unquoted(raw: pa.ChunkedArray) -> pa.ChunkedArray:
    """JSON scalars as the text that the database parses."""
    texts = raw.combine_chunks().storage
    if not pc.any(pc.starts_with(texts, '"')).as_py():
        return texts
    return pa.array(
        [msgspec.json.decode(each) if each and each[0] == '"' else each for each in texts.to_pylist()], pa.string()
    )


class Loader:
    def __init__(self, table: str, key: Sequence[str], dead_letters: bool, latest_by: Sequence[str] = ()) -> None:
        if latest_by and not key:
            raise ConfigError("--latest-by orders the rows of a key. Add --key.")
        self._table, self._key, self._latest_by = table, key, latest_by
        self._on_error = "dead_letter" if dead_letters else "fail"
        self._scanner = FieldScanner()
        # Each field name seen in this run that matched a column.
        self._spellings: set[str] = set()
        self._reported: set[str] = set()

    def check(self, store: StoreArgument) -> None:
        """Refuse a missing table before the first record arrives."""
        with open_store(store) as opened:
            if not isinstance(opened, SqlStore):
                raise ConfigError(
                    "run writes a table, so its store must be the Postgres or SQLite database that has it."
                )
            opened.check()
            with opened.database.reading() as connection:
                open_table(connection, self._table)

    def __call__(self, batch: Batch) -> None:
        # Not `batch.connection`, which would count as an output that may hold any record.
        columns = [column for column in batch._open_table(self._table).columns if column.name not in ADDED_COLUMNS]
        key, latest_by = (_find_column_names(names, columns) for names in (self._key, self._latest_by))
        decoded, values, fields = self._decode(batch, columns)
        spellings = {column: [name for name in fields if fields[name] is column] for column in columns}
        # Elsewhere an absent field and a null give the same result.
        distinguished = [
            column
            for column in columns
            if len(spellings[column]) > 1 or ((key or column.has_default) and column.name not in (*key, *latest_by))
        ]
        presence = self._find_presence(
            decoded, values, [name for column in distinguished for name in spellings[column]]
        )
        rows = decoded.select(COORDINATES.names)
        is_rejected = _find_unrelated(decoded, values, fields)
        self._reject_rows(batch, decoded, is_rejected, f"has no field that is a column of the table {self._table}")
        for column in columns:
            rows = rows.append_column(column.name, _combine_spellings(decoded, spellings[column], column))
            if column in distinguished:
                counts = np.sum([presence[name] for name in spellings[column]], axis=0)
                reason = f"has two fields, in different letter case, for the column {column.name}"
                self._reject_rows(batch, decoded, counts > 1, reason)
                is_rejected |= counts > 1
                if not counts.all() and column.name not in (*key, *latest_by):
                    rows = rows.append_column(ABSENT + column.name, pa.array(counts == 0))
        rows = rows.filter(~is_rejected) if is_rejected.any() else rows
        if key:
            batch.upsert(rows, self._table, key=key, latest_by=latest_by, on_error=self._on_error)
        else:
            batch.append(rows, self._table, on_error=self._on_error)

    def _decode(self, batch: Batch, columns: Sequence[Column]) -> tuple[pa.Table, pa.ChunkedArray, dict[str, Column]]:
        """The rows, the raw value of each, and the column of each of their fields."""
        while True:
            fields = _match_fields(self._spellings, columns)
            fields |= {column.name: column for column in columns if column not in fields.values()}
            schema = pa.schema((name, _json_type(column)) for name, column in fields.items())
            decoded = batch.json(schema, on_error=self._on_error)
            values = _find_raw_values(batch.records, decoded)
            names = self._scanner.find_names(values)
            matched = _match_fields(names, columns)
            self._spellings.update(matched)
            if matched.keys() <= fields.keys():
                self._report_unmatched(names - matched.keys())
                return decoded, values, fields

    def _report_unmatched(self, names: set[str]) -> None:
        if names and not self._spellings and self._on_error == "fail":
            raise ConfigError(
                f"The records have the fields {listed(sorted(names), 20)}, and the table {self._table} has none. "
                "Check the topic and the table."
            )
        if unreported := sorted(names - self._reported):
            fields = listed(unreported, _MAX_NAMES_PER_WARNING)
            log.warning("The table %s has no column for the field %s, which is left out.", self._table, fields)
            self._reported = set(names)

    def _find_presence(self, decoded: pa.Table, values: pa.ChunkedArray, names: Sequence[str]) -> dict[str, Mask]:
        presence = {name: as_mask(decoded[name].is_valid()).copy() for name in names}
        if incomplete := [name for name in names if decoded[name].null_count]:
            has_null = as_mask(pc.match_substring(values, "null"))
            for name, is_present in self._scanner.find_present(values.filter(has_null), incomplete).items():
                presence[name][has_null] = is_present
        return presence

    def _reject_rows(self, batch: Batch, decoded: pa.Table, is_rejected: Mask, reason: str) -> None:
        if is_rejected.any():
            if self._on_error == "fail":
                raise refused_row(decoded, int(is_rejected.argmax()), reason)
            batch.dead_letter(decoded.filter(is_rejected), reason)


def _find_unrelated(decoded: pa.Table, values: pa.ChunkedArray, fields: Mapping[str, Column]) -> Mask:
    """The records that have fields, but none of `fields`. A row of defaults would lose all that they hold."""
    is_unrelated = np.ones(len(decoded), bool)
    for name in fields:
        if not decoded[name].null_count:
            return np.zeros(len(decoded), bool)
        is_unrelated &= as_mask(decoded[name].is_null())
    names_by_record = map(read_field_names, values.filter(is_unrelated).to_pylist())
    is_unrelated[is_unrelated] = [bool(names) and fields.keys().isdisjoint(names) for names in names_by_record]
    return is_unrelated


def _match_fields(names: set[str] | Sequence[str], columns: Sequence[Column]) -> dict[str, Column]:
    """Letter case matters only where it tells two columns apart."""
    exact = {column.name: column for column in columns}
    by_lower_case: dict[str, list[Column]] = {}
    for column in columns:
        by_lower_case.setdefault(column.name.lower(), []).append(column)
    candidates = {
        name: [exact[name]] if name in exact else by_lower_case.get(name.lower(), []) for name in sorted(names)
    }
    return {name: alike[0] for name, alike in candidates.items() if len(alike) == 1}


def _find_column_names(names: Sequence[str], columns: Sequence[Column]) -> list[str]:
    matched: Mapping[str, Column] = _match_fields(names, columns)
    return [matched[name].name if name in matched else name for name in names]


def _find_raw_values(records: pa.Table, decoded: pa.Table) -> pa.ChunkedArray:
    if len(decoded) == len(records):
        return records["value"]
    numbered = records.select(Coordinates._fields).append_column("index", create_range(len(records)))
    found = numbered.join(select_coordinates(decoded), list(Coordinates._fields), join_type="left semi")
    return records["value"].take(np.sort(found["index"].to_numpy()))


def _combine_spellings(decoded: pa.Table, names: Sequence[str], column: Column) -> pa.Array | pa.ChunkedArray:
    candidates = [_unquoted(decoded[name]) if _takes_any_scalar(column) else decoded[name] for name in names]
    if len(candidates) == 1:
        return candidates[0]
    return reduce(pc.coalesce, (get_storage(pa.chunked_array(values).combine_chunks()) for values in candidates))
