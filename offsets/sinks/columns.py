"""Matches a frame's columns to a table's, and casts values to fit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import as_python, cast, describe_cast_error, has_non_finite, is_list, is_text, map_elements, text_of
from offsets.decoding import ADDED_COLUMNS
from offsets.errors import ConfigError
from offsets.model import listed
from offsets.sifting import Refused

# Stands for a numeric column with no declared scale.
ANY_DECIMAL = pa.decimal256(76, 38)
# Stands for a column with no declared type.
AS_GIVEN = pa.null()
_MOST_DIGITS = 76
# Where a float's noise shows, its shortest text has fewer than this many places past the column's.
_GUARD_DIGITS = 6
_UUID = r"^[0-9a-fA-F]{32}$"
_JSON = msgspec.json.Encoder(decimal_format="number")


class Column(NamedTuple):
    name: str
    # As the database spells it.
    declared: str
    # What holds its values, or in an array column its elements. None: the database parses them from text.
    kind: pa.DataType | None
    is_array: bool = False
    has_default: bool = False
    # The type under any domain.
    domain_base: str = ""
    # A COLLATE clause.
    collation: str = ""
    is_required: bool = False
    max_length: int | None = None
    # Whether the database may refuse a value that has been fitted.
    is_parsed: bool = False
    # Whether Arrow's equality and order of fitted values are the database's.
    equals_as_arrow: bool = True
    sorts_as_arrow: bool = True

    @property
    def base_type(self) -> str:
        return self.domain_base or self.declared


def match_columns(names: Sequence[str], columns: Sequence[Column], table: str) -> dict[str, Column]:
    """The table's column for each of the frame's. Letter case matters only where it tells two apart."""
    exact = {column.name: column for column in columns}
    matched = {}
    for name in names:
        alike = [exact[name]] if name in exact else [c for c in columns if c.name.lower() == name.lower()]
        if len(alike) == 1 and (name in exact or alike[0].name not in names):
            matched[name] = alike[0]
    if unknown := [name for name in names if name not in matched and name not in ADDED_COLUMNS]:
        raise ConfigError(
            f"The table {table} has no column {listed(unknown)}; it has {listed(exact, 30)}. "
            "Add it to the table, or rename or drop it in the frame."
        )
    if not matched:
        raise ConfigError(f"The frame has no column of the table {table}, which has {listed(exact, 30)}.")
    return matched


def sql_type(kind: pa.DataType) -> str:
    """The Postgres type that holds every value of `kind`. SQLite understands the same names."""
    types = pa.types
    if types.is_dictionary(kind):
        return sql_type(kind.value_type)
    tests = {
        "boolean": types.is_boolean(kind),
        "numeric": types.is_decimal(kind) or kind == pa.uint64(),
        "bigint": types.is_integer(kind),
        "double precision": types.is_floating(kind),
        "bytea": kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind),
        "timestamptz": types.is_timestamp(kind) and kind.tz,
        "timestamp": types.is_timestamp(kind),
        "date": types.is_date(kind),
        "time": types.is_time(kind),
        "interval": types.is_duration(kind),
        "uuid": kind == pa.uuid(),
        "jsonb": types.is_nested(kind) or kind == pa.json_(),
    }
    return next((name for name, holds in tests.items() if holds), "text")


def describe_column(column: Column) -> str:
    return f"column {column.name} ({column.declared})"


def fit(values: pa.Array | pa.ChunkedArray, column: Column) -> pa.Array:
    """Raises `Refused` if a value does not fit, and `ConfigError` if no value of its type could."""
    try:
        array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if not column.is_array or is_text(array.type) or pa.types.is_null(array.type):
            return _fit(array, None if column.is_array else column.kind)
        if not is_list(array.type):
            raise pa.ArrowNotImplementedError("it is not a list")
        # Postgres parses JSON and UUID elements from text.
        return map_elements(
            array, partial(_fit, kind=None if isinstance(column.kind, pa.BaseExtensionType) else column.kind)
        )
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise ConfigError(
            f"A {values.type} cannot go into the column {column.name} ({column.declared}): {error}. "
            "Convert it in the handler."
        ) from None
    except (ValueError, OverflowError) as error:
        cause, detail = describe_cast_error(error)
        raise Refused(f"{describe_column(column)}: {cause}", detail) from None


def _fit(values: pa.Array, kind: pa.DataType | None) -> pa.Array:
    types = pa.types
    if values.type == kind:
        return values
    if types.is_dictionary(values.type):
        words = values.dictionary
        values = (words.cast(pa.string()) if is_text(words.type) else words).take(values.indices)
    if values.type == pa.uuid() and kind != pa.binary():
        values = pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    if isinstance(values.type, pa.BaseExtensionType):
        values = values.storage
    if is_text(values.type):
        values = values.cast(pa.string())
    if kind == AS_GIVEN:
        return _as_json(values) if types.is_nested(values.type) else values
    if kind == pa.json_():
        return pa.ExtensionArray.from_storage(kind, _as_json(values))
    if kind == pa.uuid():
        return pa.ExtensionArray.from_storage(kind, _as_uuid(values))
    if kind is not None and types.is_decimal(kind):
        return _as_decimal(values, kind)
    if kind is None or (types.is_duration(kind) and is_text(values.type)):
        kind = pa.string()
    return cast(values, kind)


def _as_decimal(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_integer(values.type):
        values = values.cast(pa.decimal128(20, 0))
    if kind == ANY_DECIMAL:
        return values if pa.types.is_decimal128(values.type) else cast(values, pa.string())
    if not pa.types.is_floating(values.type):
        return cast(values, kind)
    # 0.1 + 0.2 fits two decimal places, and 0.125 does not.
    result, exact = values.cast(kind), values.cast(pa.float64())
    noise = 4 * float(np.finfo(values.type.to_pandas_dtype()).eps)
    error = pc.abs(pc.subtract(result.cast(pa.float64()), exact))
    if pc.any(pc.greater(error, pc.multiply(pc.max_element_wise(pc.abs(exact), 1.0), noise))).as_py():
        raise ValueError(f"the value has more than {kind.scale} decimal places; round it first")
    # With enough places the binary fraction shows, as in 0.100000000000000006. The shortest text is the number meant.
    shows_noise = pc.greater(pc.multiply(pc.abs(exact), noise), 10.0 ** -(kind.scale + 1))
    if pc.any(shows_noise).as_py() and kind.precision <= _MOST_DIGITS - _GUARD_DIGITS:
        wide = pa.decimal256(_MOST_DIGITS, kind.scale + _GUARD_DIGITS)
        shortest = pc.round(values.filter(shows_noise).cast(pa.string()).cast(wide), kind.scale).cast(kind)
        result = pc.replace_with_mask(result, shows_noise.fill_null(False), shortest)
    return result


def _as_uuid(values: pa.Array) -> pa.Array:
    if not is_text(values.type):
        return values.cast(pa.binary(16))
    digits = pc.replace_substring(values, "-", "").fill_null("0" * 32)
    if not pc.all(pc.match_substring_regex(digits, _UUID), min_count=0).as_py():
        raise ValueError("the value is not a UUID")
    packed = pa.py_buffer(bytes.fromhex(text_of(digits, "").to_pybytes().decode()))
    every = pa.Array.from_buffers(pa.binary(16), len(values), [None, packed])
    return pc.if_else(values.is_valid(), every, pa.scalar(None, every.type))


def _as_json(values: pa.Array) -> pa.Array:
    """Text and bytes are taken to be JSON already."""
    if is_text(values.type) or values.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return values.cast(pa.string())
    if has_non_finite(values):
        raise ValueError("JSON cannot hold NaN or infinity")
    rows = as_python(values)
    return pa.array([None if row is None else _JSON.encode(row) for row in rows], pa.string())
