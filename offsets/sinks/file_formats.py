"""Writes one batch as local Parquet, JSON or CSV files, in Hive's layout if it is partitioned."""

from __future__ import annotations

import re
from datetime import date
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from offsets.arrays import as_python, has_non_finite
from offsets.errors import BatchError, ConfigError
from offsets.sinks.conversion import (
    VALUE_ERRORS,
    cast_columns,
    concatenate_frames,
    convert_column,
    get_leaf_arrays,
    map_leaf_types,
    replace_view_type,
)
from offsets.sinks.frames import refused_row, without_added_columns
from offsets.sinks.reducing import group_numbers, require_columns

BATCH_COLUMN = "offsets_batch"
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Of local file systems and HDFS.
MAX_FILE_NAME_BYTES = 255
_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MIN_SECONDS, _MAX_SECONDS = ((day - date(1970, 1, 1)).days * 86_400 for day in (date.min, date.max))
_JSON_ENCODER = msgspec.json.Encoder(decimal_format="number")


def _encode_json(batch: pa.RecordBatch) -> bytes:
    if any(map(has_non_finite, batch.columns)):
        raise ValueError("JSON cannot hold NaN or infinity")
    return _JSON_ENCODER.encode_lines(as_python(batch))


def _write_json(rows: pa.Table, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(map(_encode_json, rows.to_batches(10_000)))


def _write_parquet(rows: pa.Table, path: Path) -> None:
    # Dictionaries pay only for text.
    text_columns = [field.name for field in rows.schema if not pa.types.is_primitive(field.type)]
    pyarrow.parquet.write_table(rows, path, use_dictionary=text_columns)


_WRITERS = {"parquet": _write_parquet, "json": _write_json, "csv": pyarrow.csv.write_csv}


class FileOptions(NamedTuple):
    format: str
    partition_by: tuple[str, ...]

    def check(self, rows: pa.Table) -> None:
        rows = without_added_columns(rows)
        if self.format not in _WRITERS:
            raise ConfigError(f"format must be 'parquet', 'json' or 'csv', not {self.format!r}.")
        require_columns(rows, self.partition_by)
        if len(set(self.partition_by)) < len(self.partition_by):
            raise ConfigError("partition_by names a column twice. Remove one.")
        if len(self.partition_by) >= rows.num_columns:
            raise ConfigError("The frame needs a column besides those of partition_by and those that json() added.")
        if self.partition_by and BATCH_COLUMN in rows.column_names:
            raise ConfigError(f"With partition_by, readers take {BATCH_COLUMN} from the path. Rename that column.")
        if nested := [name for name in self.partition_by if pa.types.is_nested(rows[name].type)]:
            raise ConfigError(f"partition_by names {nested[0]}, which has a nested type. Use a primitive column.")


def write_batch(parts: list[pa.Table], path: Path, options: FileOptions, destination: str) -> None:
    """Create `path`: a file, or with `partition_by` a directory."""
    rows = _convert_types(concatenate_frames(parts, destination), options, destination)
    data = without_added_columns(rows).drop_columns(list(options.partition_by))
    if options.format == "csv" and data.num_columns == 1 and data[0].null_count:
        reason = "is null in the only CSV column, and readers skip an empty line"
        raise refused_row(rows, pc.index(data[0].is_null(), True).as_py(), reason)
    write = _WRITERS[options.format]
    try:
        if options.partition_by:
            for directory, indices in _create_partitions(rows, path, options.partition_by):
                write(data.take(indices), directory / f"part.{options.format}")
        else:
            write(data, path)
    except (*VALUE_ERRORS, TypeError, NotImplementedError):
        raise _find_unwritable_column(rows, data.column_names, options.format, path.with_name("trial")) from None


def _find_unwritable_column(rows: pa.Table, names: list[str], file_format: str, scratch_file: Path) -> BatchError:
    """Raises for a value that the format cannot hold, and returns the error for a type."""

    def write_column(values: pa.Array) -> pa.Array:
        _WRITERS[file_format](pa.table({"value": values}), scratch_file)
        return values

    for name in names:
        try:
            write_column(rows[name][:0])
            convert_column(rows, name, write_column, f"{file_format} cannot hold, such as NaN or a repeated map key")
        except (*VALUE_ERRORS, TypeError, NotImplementedError):
            return BatchError(f"The column {name} is a {rows[name].type}, which {file_format} cannot hold. Convert it.")
    return BatchError(f"The frame cannot be written as {file_format}. Check the names and types of its columns.")


def _convert_types(rows: pa.Table, options: FileOptions, destination: str) -> pa.Table:
    """Spark reads no nanoseconds, Python has none, and text formats have four digits for the year."""

    def convert_type(data_type: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(data_type) and pa.types.is_temporal(data_type.value_type):
            return convert_type(data_type.value_type)
        if pa.types.is_date64(data_type):
            return pa.date32()
        if pa.types.is_timestamp(data_type):
            return pa.timestamp(data_type.unit if options.format == "csv" else "us", data_type.tz and "UTC")
        if options.format == "json" and data_type in (pa.time64("ns"), pa.duration("ns")):
            return pa.time64("us") if pa.types.is_time(data_type) else pa.duration("us")
        return replace_view_type(data_type)

    fields = [field.with_type(map_leaf_types(field.type, convert_type)) for field in without_added_columns(rows).schema]
    rows = cast_columns(rows, pa.schema(fields), destination)
    for field in fields:
        if options.format != "parquet" or field.name in options.partition_by:
            convert_column(rows, field.name, require_four_digit_years, "is outside the years 1 to 9999")
    return rows


def require_four_digit_years(values: pa.Array) -> pa.Array:
    for leaf in get_leaf_arrays(values):
        if pa.types.is_date32(leaf.type):
            seconds = [bound.value * 86_400 for bound in pc.min_max(leaf).values() if bound.is_valid]
        elif pa.types.is_timestamp(leaf.type):
            units = _UNITS_PER_SECOND[leaf.type.unit]
            seconds = [bound.value // units for bound in pc.min_max(leaf).values() if bound.is_valid]
        else:
            continue
        if not all(_MIN_SECONDS <= second < _MAX_SECONDS + 86_400 for second in seconds):
            raise ValueError("the year is out of range")
    return values


def _create_partitions(rows: pa.Table, root: Path, names: tuple[str, ...]) -> list[tuple[Path, pa.Array]]:
    """Create a directory for each partition. Returns it with the indices of its rows."""
    texts = pa.table({name: convert_column(rows, name, _format_partition_values, "is not text") for name in names})
    groups = group_numbers(texts, names)
    partitions, created = [], set()
    root.mkdir()
    for indices in np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1]):
        directory, row = root, int(indices[0])
        for name in names:
            directory /= _format_directory_name(name, texts[name][row].as_py())
            if len(directory.name.encode()) > MAX_FILE_NAME_BYTES:
                reason = f"makes a directory name of over {MAX_FILE_NAME_BYTES} bytes"
                raise refused_row(rows, row, f"has a value in the partition column {name} that {reason}")
            try:
                directory.mkdir(exist_ok=str(directory) in created)
            except FileExistsError:
                reason = "this case-insensitive file system cannot distinguish from another value"
                raise refused_row(rows, row, f"has a value in the partition column {name} that {reason}") from None
            created.add(str(directory))
        partitions.append((directory, indices))
    return partitions


def _format_partition_values(values: pa.Array) -> pa.Array:
    """Spark cannot read a directory with an empty value, so as in Hive it shares the partition of null."""
    texts = values.cast(pa.string())
    if pa.types.is_floating(values.type):
        # Spark parses only Java's spellings, and does not unescape the "+" of an exponent.
        for pattern, replacement in (("-?nan", "NaN"), ("inf", "Infinity"), (r"\+", "")):
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _format_directory_name(name: str, value: str | None) -> str:
    """As Hive and Spark name a partition's directory. Spark undoes the escapes of ASCII only."""

    def escape_text(text: str) -> str:
        return re.sub(r"[\x00-\x7f]+", lambda match: quote(match[0], safe=" "), text)

    if value == NULL_PARTITION:
        return f"{escape_text(name)}=%5F{value[1:]}"
    return f"{escape_text(name)}={NULL_PARTITION if value is None else escape_text(value)}"
