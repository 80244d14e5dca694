"""Merges the surviving rows of each key into one, column by column."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import Indices, Mask, as_mask
from offsets.sifting import Refused
from offsets.sinks.columns import ANY_DECIMAL, Column, fit
from offsets.sinks.comparing import find_ranks
from offsets.sinks.reducing import Reduction
from offsets.sinks.table import Table
from offsets.sinks.upsert_sql import SumForms


def merge_rows(
    table: Table,
    rows: pa.Table,
    reduction: Reduction,
    merges: Mapping[Column, str],
    absent_flags: Mapping[str, Column],
    is_current: Mask,
) -> tuple[pa.Table, SumForms]:
    """Raises `Refused` if only the rows one by one can give the result."""
    latest = reduction.find_last(is_current)
    result = rows.take(np.where(latest < 0, reduction.first, latest))
    listed: list[str] = []
    magnitudes: list[tuple[str, int | Decimal]] = []
    merged: dict[str, pa.Array | pa.ChunkedArray] = {}
    for column, how in merges.items():
        name, values = column.name, rows[column.name]
        if how == "keep":
            merged[name] = values.take(reduction.first)
        elif how == "coalesce":
            merged[name] = _take_or_null(values, reduction.find_last(as_mask(values.is_valid())))
        elif how in ("min", "max"):
            merged[name] = _find_extremes(table, column, rows, reduction, how)
        elif how == "sum" and (pa.types.is_integer(values.type) or pa.types.is_decimal128(values.type)):
            merged[name], magnitude = _add_exactly(column, values, reduction)
            magnitudes.append((name, magnitude))
        elif how == "sum":
            if not table.has_arrays:
                raise Refused("the sum depends on the order of its terms")
            merged[name] = reduction.aggregate(values, "list")
            listed.append(name)
        elif flag := absent_flags.get(name):
            present = reduction.find_last(~as_mask(rows[flag.name]))
            merged[name], merged[flag.name] = _take_or_null(values, present), pa.array(present < 0)
    for name, values in merged.items():
        result = result.set_column(result.schema.get_field_index(name), name, values)
    return result, SumForms(listed, magnitudes)


def _take_or_null(values: pa.ChunkedArray, indices: Indices) -> pa.ChunkedArray:
    return values.take(pa.array(indices, mask=indices < 0))


def _find_extremes(table: Table, column: Column, rows: pa.Table, reduction: Reduction, how: str) -> pa.ChunkedArray:
    values, types = rows[column.name], pa.types
    # Arrow's own pass over NaN, which Postgres takes for the largest number.
    is_plain_float = types.is_floating(values.type) and not pc.any(pc.is_nan(values)).as_py()
    if column.sorts_as_arrow and (is_plain_float or types.is_integer(values.type) or types.is_timestamp(values.type)):
        return reduction.aggregate(values, how)
    ranks = find_ranks(table, [column], rows)
    ranks = ranks if how == "min" else ranks.max() - ranks
    return _take_or_null(values, reduction.find_smallest(ranks, as_mask(values.is_valid())))


def _add_exactly(column: Column, values: pa.ChunkedArray, reduction: Reduction) -> tuple[pa.Array, int | Decimal]:
    """The sums, and how far a running total can be from its start; zero if the final total is the furthest."""
    lowest, highest = (bound or 0 for bound in pc.min_max(values).as_py().values())
    # Arrow's sums wrap around in silence.
    is_integer = pa.types.is_integer(values.type)
    limit = 2**63 if is_integer else 10 ** (38 - values.type.scale)
    # The lowest value of a narrow type has no opposite in it.
    values = values.cast(pa.int64()) if pa.types.is_signed_integer(values.type) else values
    if max(-lowest, highest) * len(values) >= limit:
        values = values.cast(pa.decimal128(38, 0) if is_integer else pa.decimal256(76, values.type.scale))
    totals = fit(reduction.aggregate(values, "sum"), column)
    if lowest >= 0 or highest <= 0 or column.kind == ANY_DECIMAL:
        return totals, 0
    magnitudes = fit(reduction.aggregate(pc.abs(values), "sum"), column)
    return totals, pc.max(magnitudes).as_py() or 0
