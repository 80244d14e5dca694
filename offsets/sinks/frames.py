"""Any frame that a handler may pass, as Arrow."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import as_mask
from offsets.decoding import ADDED_COLUMNS
from offsets.errors import BadRecordError, BatchError, ConfigError
from offsets.model import Coordinates, listed
from offsets.sifting import Reason

# The start of the name of a boolean column that flags the rows from which another column is absent.
ABSENT = "offsets_absent:"
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def is_spark(frame: object) -> bool:
    return type(frame).__module__.startswith("pyspark.") or "_jdf" in getattr(frame, "__dict__", ())


def to_arrow(frame: Any) -> pa.Table:
    if is_spark(frame):
        from offsets.engines.schemas import to_arrow_schema

        # Spark 3.5 has no public way to collect as Arrow.
        batches = frame._collect_as_arrow()
        table = pa.Table.from_batches(batches) if batches else to_arrow_schema(frame.schema).empty_table()
        # Spark labels timestamps, nested ones too, with the session's zone.
        table = table.cast(to_arrow_schema(frame.schema)) if "tz=" in str(table.schema.types) else table
    elif hasattr(frame, "__arrow_c_stream__"):
        table = _without_views(frame if isinstance(frame, pa.Table) else pa.table(frame))
        # pandas stores row labels that are no longer a range, as after a filter. They are not data.
        table = table.drop_columns([name for name in table.column_names if _UNNAMED_INDEX.fullmatch(name)])
    else:
        raise ConfigError(
            f"A frame is a Spark DataFrame or a pyarrow, Polars, pandas or DuckDB table, not {type(frame).__name__}."
        )
    names = table.column_names
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ConfigError(f"The frame has more than one column named {listed(repeated)}. Rename or drop one.")
    return table


def _without_views(table: pa.Table) -> pa.Table:
    """Arrow cannot sort or pick from the string views that Polars gives."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    for index, field in enumerate(table.schema):
        if pa.types.is_string_view(field.type) or pa.types.is_binary_view(field.type):
            table = table.set_column(index, field.name, table[index].cast(plain[field.type]))
    return table


def without_added_columns(table: pa.Table) -> pa.Table:
    return table.drop_columns([name for name in table.column_names if name in ADDED_COLUMNS])


def in_utc(table: pa.Table) -> pa.Table:
    """Delta knows no other zone, and files should not differ by the engine that wrote them."""

    def relabelled(field: pa.Field) -> pa.Field:
        zoned = pa.types.is_timestamp(field.type) and field.type.tz
        return field.with_type(pa.timestamp(field.type.unit, "UTC")) if zoned else field

    return table.cast(pa.schema(map(relabelled, table.schema)))


def get_coordinate_names(table: pa.Table) -> dict[str, str]:
    """By field of `Coordinates`, the frame's column for it. Without the underscore, only all three count."""
    for prefix in "_", "":
        names = {field: prefix + field for field in Coordinates._fields if _holds_coordinate(table, prefix + field)}
        if len(names) == len(Coordinates._fields):
            return names
    return {field: f"_{field}" for field in Coordinates._fields if _holds_coordinate(table, f"_{field}")}


def _holds_coordinate(table: pa.Table, name: str) -> bool:
    index = table.schema.get_field_index(name)
    return index >= 0 and (name.endswith("topic") or pa.types.is_integer(table.schema.field(index).type))


def select_coordinates(table: pa.Table) -> pa.Table | None:
    """Topic, partition and offset of the records behind the rows, if the frame still tells."""
    names = get_coordinate_names(table)
    if len(names) < len(Coordinates._fields):
        return None
    return table.select(list(names.values())).rename_columns(list(names))


def coordinates_of(table: pa.Table, row: int) -> Coordinates | None:
    return get_record(select_coordinates(table), row)


def get_record(coordinates: pa.Table | None, row: int) -> Coordinates | None:
    found: list[Any] = [None] if coordinates is None else [values[row].as_py() for values in coordinates.columns]
    return None if None in found else Coordinates(*found)


def find_records(coordinates: pa.Table, records: Collection[Coordinates]) -> list[tuple[int, Coordinates]]:
    """The index and the record of each row of `coordinates` that is one of `records`."""
    offsets = pa.array({record.offset for record in records}, pa.int64())
    indices = np.flatnonzero(as_mask(pc.is_in(coordinates["offset"].cast(pa.int64()), offsets)))
    candidates = coordinates.select(Coordinates._fields).take(indices)
    found = map(Coordinates, *(values.to_pylist() for values in candidates.columns))
    requested = set(records)
    return [(index, record) for index, record in zip(indices.tolist(), found, strict=True) if record in requested]


def refused_row(table: pa.Table, row: int, reason: str) -> BatchError:
    if coordinates := coordinates_of(table, row):
        return BadRecordError(reason, *coordinates)
    return BatchError(
        f"Row {row + 1} of the frame {reason}. No position moved. Correct the handler or the destination; "
        "keep the columns _topic, _partition and _offset in the frame to have the record named."
    )


def describe_unnamed_refusal(reason: Reason) -> BatchError:
    return BatchError(
        f"A row {reason.summary}. Its record cannot be left out of the batch's outputs, so a replay would repeat it. "
        "No position moved. Keep the columns _topic, _partition and _offset in the frame."
    )
