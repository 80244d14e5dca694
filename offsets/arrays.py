"""Arrow casts that raise `ValueError` rather than change a value, and walks over nested arrays."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Mask = np.ndarray[Any, np.dtype[np.bool_]]
Indices = np.ndarray[Any, np.dtype[np.int64]]

_ENDS_WITH_ZONE = r"[T ]\d\d.*(Z|[+-]\d\d(:?\d\d)?)$"


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def get_storage(values: pa.Array) -> pa.Array:
    return values.storage if isinstance(values.type, pa.BaseExtensionType) else values


def as_array(values: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` alone would copy even a single chunk."""
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def as_mask(flags: pa.Array | pa.ChunkedArray) -> Mask:
    """A null is false."""
    return np.asarray(flags.cast(pa.bool_()).fill_null(False))


def create_range(count: int) -> pa.Array:
    return pa.array(np.arange(count, dtype=np.int64))


def find_running_maxima(values: Indices, groups: Indices) -> Indices:
    """For each row, the largest of `values` so far in its group. Both hold small numbers, from zero."""
    order = np.argsort(groups, kind="stable")
    bases = groups[order] * (values.max(initial=0) + 1)
    maxima = np.empty_like(values)
    maxima[order] = np.maximum.accumulate(bases + values[order]) - bases
    return maxima


def find_last_rows(groups: Indices, is_chosen: Mask) -> Indices:
    """For each group, the index of its last chosen row, or -1."""
    last = np.full(groups.max(initial=-1) + 1, -1)
    indices = np.flatnonzero(is_chosen)
    np.maximum.at(last, groups if len(indices) == len(groups) else groups[indices], indices)
    return last


def describe_cast_error(error: Exception) -> tuple[str, str]:
    """A summary and a detail. Our own errors are plain `ValueError`s; those of libraries quote the value."""
    if type(error) is ValueError:
        return str(error), ""
    return "the value is malformed or out of range, or would change", str(error)


def int64_array(numbers: Iterable[int | None], count: int) -> pa.Array:
    """Raises `struct.error` for a None. It takes a third of the time of `pyarrow.array`."""
    return pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(struct.Struct(f"{count}q").pack(*numbers))])


def string_array(texts: list[Any]) -> pa.Array:
    """Short ASCII texts take under half the time of `pyarrow.array`."""
    # Raised for a None, and for a length over 255.
    with suppress(TypeError, ValueError):
        lengths = np.frombuffer(bytes(1) + bytes(map(len, texts)), np.uint8)
        if (joined := "".join(texts)).isascii() and len(joined) < 2**31:
            bounds = pa.py_buffer(np.cumsum(lengths, dtype=np.int32))
            return pa.Array.from_buffers(pa.string(), len(texts), [None, bounds, pa.py_buffer(joined.encode())])
    return pa.array(texts, pa.string())


def is_present(table: pa.Table, column: str) -> Mask:
    """For each row, whether it has a value in `column`, which the table may lack."""
    nulls = table[column].null_count if column in table.column_names else len(table)
    if nulls in (0, len(table)):
        return np.full(len(table), not nulls)
    return np.asarray(table[column].is_valid())


def runs(*columns: np.ndarray[Any, Any]) -> Iterable[tuple[int, int]]:
    """The starts and stops of the runs of rows that are equal in `columns`."""
    changes = reduce(np.logical_or, (each[1:] != each[:-1] for each in columns))
    return pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(columns[0])])


def as_python(values: pa.Array | pa.RecordBatch) -> list[Any]:
    """Maps become dicts. Asking for that takes Arrow three times as long, so it is asked only where there are any."""
    layout = str(values.type if isinstance(values, pa.Array) else pa.struct(values.schema))
    return list(values.to_pylist(maps_as_pydicts="strict" if "map<" in layout else None))


def format_times(rows: pa.Table) -> pa.Table:
    """With dates and times as text in each column where Python's own types cannot hold them."""

    def replace_times(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([field.with_type(replace_times(field.type)) for field in kind])
        if pa.types.is_map(kind):
            return pa.map_(replace_times(kind.key_type), replace_times(kind.item_type))
        if is_list(kind):
            return pa.list_(replace_times(kind.value_type))
        return pa.string() if pa.types.is_temporal(kind) else kind

    for index, field in enumerate(rows.schema):
        try:
            rows[index].to_pylist()
        except (OverflowError, ValueError):
            rows = rows.set_column(index, field.name, rows[index].cast(replace_times(field.type)))
    return rows


def text_of(strings: pa.Array, separator: str | bytes) -> pa.Buffer:
    """All of `strings`, joined."""
    return pc.binary_join(pa.ListArray.from_arrays([0, len(strings)], strings), separator)[0].as_buffer()


def cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """A time with no zone is in UTC, whichever way the cast goes."""
    source, types = values.type, pa.types
    if source == kind:
        return values
    if is_text(source) and types.is_timestamp(kind):
        zoned = pc.match_substring_regex(values, _ENDS_WITH_ZONE)
        nothing = pa.scalar(None, source)
        with_zone = _trim_fraction(pc.if_else(zoned, values, nothing)).cast(pa.timestamp(kind.unit, "UTC"))
        without = _trim_fraction(pc.if_else(zoned, nothing, values)).cast(pa.timestamp(kind.unit))
        return pc.coalesce(with_zone.cast(kind), without.cast(kind))
    if is_text(source) and types.is_time(kind):
        if pc.any(pc.match_substring_regex(values, "[Z+-]")).as_py():
            raise ValueError("a time of day cannot hold a zone")
        day = pc.binary_join_element_wise("1970-01-01T", values.cast(pa.string()), "")
        return day.cast(pa.timestamp(kind.unit)).cast(kind)
    if types.is_timestamp(source) and not types.is_timestamp(kind):
        if not (types.is_date(kind) or is_text(kind)):
            raise pa.ArrowNotImplementedError(f"a timestamp is not a {kind}")
        values = values.cast(pa.timestamp(source.unit, source.tz and "UTC"))
    elif types.is_temporal(kind) and not (types.is_temporal(source) or is_text(source) or types.is_null(source)):
        raise pa.ArrowNotImplementedError("a number does not tell its unit of time")
    result = values.cast(kind)
    if types.is_floating(kind) and pc.sum(pc.is_inf(result)).as_py() and not _infinite_before(values, result):
        raise ValueError(f"a number is too large for {kind}")
    if types.is_float32(kind) and types.is_float64(source) and _count_zeros(result) != _count_zeros(values):
        raise ValueError(f"a number is too small for {kind}")
    narrowed = types.is_boolean(kind) and not is_text(source)
    if (narrowed or (types.is_date(kind) and types.is_timestamp(source))) and result.cast(values.type) != values:
        raise ValueError(f"a value would change as a {kind}")
    return result


def _count_zeros(numbers: pa.Array) -> int:
    return int(pc.sum(pc.equal(numbers, 0), min_count=0).as_py())


def _trim_fraction(times: pa.Array) -> pa.Array:
    """Many producers always write nine digits of a second; zeros at the end lose nothing."""
    return pc.replace_substring_regex(times, r"(\.\d{6})0{1,3}(\D|$)", r"\1\2")


def _infinite_before(values: pa.Array, result: pa.Array) -> bool:
    culprits = values.filter(pc.is_inf(result)).cast(pa.string())
    return bool(pc.all(pc.match_substring(culprits, "inf", ignore_case=True)).as_py())


def map_elements(values: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Lists, of any depth, with `convert` applied to their innermost elements."""
    if not is_list(values.type):
        return convert(values)
    lengths = pc.list_value_length(values).fill_null(0).cast(pa.int32())
    bounds = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
    return pa.ListArray.from_arrays(bounds, map_elements(values.flatten(), convert), mask=values.is_null())


def has_non_finite(values: pa.Array) -> bool:
    kind = values.type
    if pa.types.is_struct(kind):
        return any(map(has_non_finite, values.flatten()))
    if pa.types.is_map(kind) or is_list(kind):
        return has_non_finite(values.cast(pa.list_(kind.field(0))).flatten())
    return bool(pa.types.is_floating(kind) and not pc.all(pc.is_finite(values), min_count=0).as_py())
