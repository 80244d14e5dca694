"""Converts frames to the types of a destination. A value that would change is an error that names its row."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import cast, is_list
from offsets.errors import ConfigError
from offsets.sifting import Refused, sift
from offsets.sinks.frames import refused_row

# The messages of these errors quote values, so they are never shown.
VALUE_ERRORS = (ValueError, OverflowError, KeyError)


class IncompatibleTypeError(Exception):
    """No value of a type can be converted. The message holds only type names."""


def cast_nested(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """`arrays.cast` at every depth. A struct may omit nullable fields, but may not lose any."""
    source = values.type
    if source == data_type:
        if pa.types.is_nested(source):
            _require_nested_non_null(values)
        return values
    if pa.types.is_null(source):
        return pa.nulls(len(values), data_type)
    if isinstance(source, pa.BaseExtensionType):
        return cast_nested(values.storage, data_type)
    if pa.types.is_dictionary(source):
        return cast_nested(values.dictionary_decode(), data_type)
    if pa.types.is_struct(source) and pa.types.is_struct(data_type):
        result = _cast_struct(values, data_type)
    elif (is_list(source) and is_list(data_type)) or (pa.types.is_map(source) and pa.types.is_map(data_type)):
        result = _cast_list(values, data_type)
    elif pa.types.is_nested(source) or pa.types.is_nested(data_type):
        raise IncompatibleTypeError(f"{source} is not {data_type}")
    else:
        return _cast_primitive(values, data_type)
    _require_nested_non_null(result)
    return result.cast(data_type)


def _cast_primitive(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    source, types = values.type, pa.types
    if types.is_timestamp(source) and types.is_timestamp(data_type):
        return values.cast(data_type)
    if types.is_temporal(source) and types.is_integer(data_type):
        raise IncompatibleTypeError(f"{source} is not a number")
    if types.is_integer(source) and types.is_decimal(data_type):
        # From an integer, Arrow demands the precision for any value of the type.
        return values.cast(pa.decimal128(38, 0)).cast(data_type)
    if (types.is_floating(source) and types.is_decimal(data_type)) or (
        types.is_decimal(source) and types.is_floating(data_type)
    ):
        return _cast_fraction(values, data_type)
    try:
        return cast(values, data_type)
    except pa.ArrowNotImplementedError:
        raise IncompatibleTypeError(f"{source} cannot be cast to {data_type}") from None


def _cast_fraction(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Between a float and a decimal, by way of the shortest text. Arrow's own cast rounds without an error."""
    texts = values.cast(pa.string())
    # A float is checked by the direct cast, so that no extreme exponent reaches the decimal parser.
    rounded = (values if pa.types.is_floating(values.type) else texts).cast(data_type)
    if not rounded.cast(pa.string()).cast(values.type).equals(values):
        raise ValueError("a number would be rounded")
    return texts.cast(data_type)


def _cast_struct(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    children = dict(zip((field.name for field in values.type), values.flatten(), strict=True))
    if unknown := sorted(children.keys() - {field.name for field in data_type}):
        raise IncompatibleTypeError(f"{data_type} has no field {unknown[0]}")
    arrays = [cast_nested(children.get(field.name, pa.nulls(len(values))), field.type) for field in data_type]
    return pa.StructArray.from_arrays(arrays, fields=list(data_type), mask=values.is_null())


def _get_elements(values: pa.Array) -> pa.Array:
    """The elements of lists, or the entries of maps."""
    return (values.cast(pa.list_(values.type.field(0))) if pa.types.is_map(values.type) else values).flatten()


def _cast_list(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    lists = values.cast(pa.list_(values.type.field(0)))
    lengths = pc.list_value_length(lists).fill_null(0)
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
    if pa.types.is_map(data_type):
        keys, items = lists.flatten().flatten()
        keys, items = cast_nested(keys, data_type.key_type), cast_nested(items, data_type.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, data_type, mask=values.is_null())
    elements = cast_nested(lists.flatten(), data_type.value_type)
    return pa.ListArray.from_arrays(offsets, elements, pa.list_(data_type.value_field), mask=values.is_null())


def _require_nested_non_null(values: pa.Array) -> None:
    data_type = values.type
    if pa.types.is_struct(data_type):
        children = zip(data_type, values.drop_null().flatten(), strict=True)
    elif is_list(data_type) or pa.types.is_map(data_type):
        children = zip([data_type.field(0)], [_get_elements(values)], strict=True)
    else:
        return
    for field, child in children:
        if child.null_count and not field.nullable:
            raise ValueError(f"the field {field.name} is not nullable")
        _require_nested_non_null(child)


def get_leaf_arrays(values: pa.Array) -> list[pa.Array]:
    """The arrays of primitive values in `values`, at any depth."""
    if pa.types.is_struct(values.type):
        return [leaf for child in values.flatten() for leaf in get_leaf_arrays(child)]
    if is_list(values.type) or pa.types.is_map(values.type):
        return get_leaf_arrays(_get_elements(values))
    return [values]


def map_leaf_types(data_type: pa.DataType, convert: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    def convert_field(field: pa.Field) -> pa.Field:
        return field.with_type(map_leaf_types(field.type, convert))

    if pa.types.is_struct(data_type):
        return pa.struct(map(convert_field, data_type))
    if pa.types.is_map(data_type):
        return pa.map_(convert_field(data_type.key_field), convert_field(data_type.item_field))
    if is_list(data_type):
        element = convert_field(data_type.value_field)
        return data_type if element == data_type.value_field else pa.list_(element)
    return convert(data_type)


def replace_view_type(data_type: pa.DataType) -> pa.DataType:
    """Arrow cannot take rows from the view types that Polars uses."""
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(data_type) else data_type


def convert_column(
    rows: pa.Table, name: str, convert: Callable[[pa.Array], pa.Array], requirement: str
) -> pa.ChunkedArray:
    """`convert` applied to a column. `requirement` completes "has a value in the column X that ..."."""

    def convert_span(start: int, stop: int) -> pa.ChunkedArray:
        column = rows[name][start:stop]
        try:
            return pa.chunked_array([convert(chunk) for chunk in column.chunks or [column.combine_chunks()]])
        except VALUE_ERRORS:
            raise Refused(requirement) from None

    def attempt_span(start: int, stop: int) -> None:
        convert_span(start, stop)

    try:
        return convert_span(0, len(rows))
    except Refused:
        row, _ = next(sift(attempt_span, 0, len(rows)))
        raise refused_row(rows, row, f"has a value in the column {name} that {requirement}") from None


def cast_columns(rows: pa.Table, schema: pa.Schema, destination: str) -> pa.Table:
    """`rows` with each column that is also in `schema` cast to its type there."""
    for field in schema:
        if (index := rows.schema.get_field_index(field.name)) < 0:
            continue
        requirement = f"does not fit the type {field.type} in {destination}"
        try:
            column = convert_column(rows, field.name, partial(cast_nested, data_type=field.type), requirement)
        except IncompatibleTypeError as error:
            raise ConfigError(
                f"The column {field.name} cannot be written to {destination}: {error}. Convert it in the handler."
            ) from None
        rows = rows.set_column(index, field.name, column)
    return rows


def unify_schemas(schemas: list[pa.Schema], destination: str) -> pa.Schema:
    """All columns of `schemas`, each in the widest of its types."""

    def decode_type(data_type: pa.DataType) -> pa.DataType:
        return replace_view_type(data_type.value_type if pa.types.is_dictionary(data_type) else data_type)

    decoded = [
        pa.schema(field.with_type(map_leaf_types(field.type, decode_type)) for field in schema) for schema in schemas
    ]
    try:
        return pa.unify_schemas(decoded, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ConfigError(f"Two frames for {destination} differ in the type of a column: {error}. Cast one.") from None


def concatenate_frames(parts: list[pa.Table], destination: str) -> pa.Table:
    """One table, in which a column that a part lacks is null."""
    if len(parts) == 1:
        return parts[0]
    schema = unify_schemas([part.schema for part in parts], destination)
    return pa.concat_tables([cast_columns(part, schema, destination) for part in parts], promote_options="default")
