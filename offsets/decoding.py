"""Strict JSON decoding. Every engine calls this, so all give the same verdict on a record."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from itertools import accumulate, chain, pairwise
from types import GenericAlias
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import (
    Mask,
    cast,
    describe_cast_error,
    int64_array,
    is_list,
    is_present,
    is_text,
    runs,
    string_array,
)
from offsets.collector import collector_paused
from offsets.engines import AHEAD, SetAside, Values
from offsets.errors import BadRecordError, ConfigError
from offsets.model import Coordinates
from offsets.sifting import Refused, sift

COORDINATES = pa.schema(
    [("_topic", pa.string()), ("_partition", pa.int32()), ("_offset", pa.int64()), ("_key", pa.binary())]
)
ADDED_COLUMNS = (*COORDINATES.names, "_deleted")
# The objects of one parse then stay in the processor's cache.
_BYTES_PER_PARSE = 512 << 10
_NULL = msgspec.Raw(b"null")


class _FieldError(Exception):
    """Its arguments are the field's name and the two parts of `describe_cast_error`."""


@dataclass(frozen=True)
class JsonDecoder:
    schema: pa.Schema
    tombstones: str = "fail"

    def __post_init__(self) -> None:
        if self.tombstones not in ("fail", "skip", "keep"):
            raise ConfigError(f"tombstones must be 'fail', 'skip' or 'keep', not {self.tombstones!r}.")
        names = [*self.schema.names, *ADDED_COLUMNS]
        if len(set(names)) < len(names) or not self.schema.names:
            raise ConfigError(
                f"A schema needs at least one field, each named once, and none of {', '.join(ADDED_COLUMNS)}."
            )
        _parser(self.schema)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled schema forgets that the items of a fixed-size list may not be null.
        return _unpickle_decoder, (self.schema.serialize(), self.tombstones)

    @cached_property
    def output_schema(self) -> pa.Schema:
        deleted = [pa.field("_deleted", pa.bool_())] if self.tombstones == "keep" else []
        return pa.schema([*(field.with_nullable(True) for field in self.schema), *COORDINATES, *deleted])

    def decode(self, records: pa.Table, set_aside: SetAside | None = None) -> pa.Table:
        """One row for each record. One that does not decode goes to `set_aside`, or raises `BadRecordError`."""
        if self.tombstones == "skip" and records["value"].null_count:
            records = records.filter(pc.is_valid(records["value"]))
        parts: list[pa.Table] = []

        def attempt(start: int, stop: int) -> None:
            parts.append(self._decode_all(records.slice(start, stop - start)))

        for start, stop in self._steps(records):
            for row, reason in sift(attempt, start, stop):
                coordinates = Coordinates(*(records[name][row].as_py() for name in Coordinates._fields))
                if set_aside is None:
                    raise BadRecordError(reason.summary, *coordinates)
                set_aside(coordinates, reason)
        return pa.concat_tables(parts or [self.output_schema.empty_table()])

    def ahead(self, values: Values) -> dict[str, pa.Array]:
        """A column for the reader to add to the records, which spares `decode` its work; none if a value is bad."""
        try:
            columns = self._fields(values)
        except Refused:
            return {}
        return {self._ahead_column: pa.StructArray.from_arrays(columns, self.schema.names)}

    @cached_property
    def _ahead_column(self) -> str:
        # Reading a schema renames a map's fields, and a copy in another process must come to the same name.
        return AHEAD + hashlib.sha256(pa.ipc.read_schema(self.schema.serialize()).serialize()).hexdigest()

    def decoded_ahead(self, records: pa.Table) -> Mask:
        return is_present(records, self._ahead_column)

    def _steps(self, records: pa.Table) -> Iterator[tuple[int, int]]:
        """Runs of rows that were decoded ahead, and short runs of the others."""
        done = self.decoded_ahead(records)
        for first, stop in runs(done) if len(records) else ():
            size = 0 if done[first] else records["value"][first:stop].nbytes
            step = max(1, _BYTES_PER_PARSE * (stop - first) // max(1, size))
            yield from pairwise([*range(first, stop, step), stop])

    def _decode_all(self, records: pa.Table) -> pa.Table:
        values = records["value"]
        if values.null_count and self.tombstones == "fail":
            raise Refused("is a tombstone, with no value; pass tombstones='skip' or 'keep' to json()")
        if self.decoded_ahead(records).all():
            columns = records[self._ahead_column].flatten()
        else:
            columns = self._fields(values.to_numpy().tolist())
        columns += [records[name[1:]] for name in COORDINATES.names]
        columns += [values.is_null()] if self.tombstones == "keep" else []
        return pa.Table.from_arrays(columns, schema=self.output_schema)

    @collector_paused()
    def _fields(self, values: Values) -> list[pa.Array]:
        try:
            return _members(*_parse(values, _parser(self.schema)), self.schema)
        except (msgspec.DecodeError, RecursionError) as error:
            # These name a path and a type, and quote nothing.
            cause, detail = str(error)[:300], ""
        except _FieldError as error:
            cause, detail = f"field {error.args[0]}: {error.args[1]}", error.args[2]
        except ValueError as error:
            cause, detail = ("it is not UTF-8", "") if isinstance(error, UnicodeError) else describe_cast_error(error)
        raise Refused(f"is not JSON of the given schema ({cause})", detail)


def _unpickle_decoder(schema: pa.Buffer, tombstones: str) -> JsonDecoder:
    return JsonDecoder(pa.ipc.read_schema(schema), tombstones)


def _parse(values: Values, parser: msgspec.json.Decoder[Any]) -> tuple[list[Any], bool]:
    """One object for each value, and whether some are null."""
    if all(values):
        text = b"\n".join(values)
        if not text.isascii():
            # msgspec does not look at the fields that it passes over.
            text.decode()
        if len(values) > 1 and _is_one_object_a_line(text, len(values)):
            # "}\n{" cannot occur inside valid JSON, so each value holds at least one whole document.
            # The count then shows that none holds two.
            if len(parsed := parser.decode_lines(text)) != len(values):
                raise ValueError("a value holds more than one document")
            return parsed, False
    return [None if value is None else parser.decode(value.decode()) for value in values], not all(values)


def _is_one_object_a_line(text: bytes, values: int) -> bool:
    """Whether no value holds a newline, and each meets the next with a brace."""
    data = np.frombuffer(text, np.uint8)
    breaks = np.flatnonzero(data == ord("\n"))
    return len(breaks) == values - 1 and bool(((data[breaks - 1] == ord("}")) & (data[breaks + 1] == ord("{"))).all())


@lru_cache(maxsize=64)
def _parser(schema: pa.Schema) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(_python_type(pa.struct(schema)))


def _python_type(kind: pa.DataType) -> Any:
    """What msgspec must find in JSON for a `kind`."""
    types = pa.types
    if types.is_struct(kind):
        # A field's name need not be a Python name.
        members: list[Any] = [
            (f"f{index}", _type_of(field), *([_NULL if field.type == pa.json_() else None] * field.nullable))
            for index, field in enumerate(kind)
        ]
        names = {f"f{index}": field.name for index, field in enumerate(kind)}
        return msgspec.defstruct("object", members, rename=names, kw_only=True, gc=False)
    if types.is_map(kind):
        return GenericAlias(dict, (str, _type_of(kind.item_field)))
    if is_list(kind):
        return GenericAlias(list, (_type_of(kind.value_field),))
    leaves = {
        int: types.is_integer(kind),
        float: types.is_floating(kind),
        bool: types.is_boolean(kind),
        Decimal: types.is_decimal(kind),
        bytes: kind in (pa.binary(), pa.large_binary()),
        str: is_text(kind) or types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind),
        msgspec.Raw: kind == pa.json_(),
    }
    for leaf in filter(leaves.get, leaves):
        return leaf
    raise ConfigError(f"json() cannot decode the type {kind}. Read it as a string or a number, and cast it.")


def _type_of(field: pa.Field) -> Any:
    plain = _python_type(field.type)
    return plain | None if field.nullable and plain is not msgspec.Raw else plain


@cache
def _getter(index: int) -> Callable[[list[Any]], list[Any]]:
    # Compiled, this is twice as quick as attrgetter.
    return eval(f"lambda objects: [each.f{index:d} for each in objects]")  # type: ignore[no-any-return]


def _members(objects: list[Any], some_are_null: bool, fields: Sequence[pa.Field]) -> list[pa.Array]:
    def column(index: int) -> list[Any]:
        if some_are_null:
            return [None if each is None else getattr(each, f"f{index}") for each in objects]
        return _getter(index)(objects)

    def convert(index: int, field: pa.Field) -> pa.Array:
        try:
            return _array(column(index), field.type)
        except (ValueError, ArithmeticError, TypeError) as error:
            raise _FieldError(field.name, *describe_cast_error(error)) from None

    return [convert(index, field) for index, field in enumerate(fields)]


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    types = pa.types
    if kind == pa.int64():
        # The quickest way, for as long as no value is None.
        with suppress(struct.error):
            return int64_array(values, len(values))
    if kind == pa.string():
        return string_array(values)
    if kind == pa.json_():
        texts = pa.array([None if each in (None, _NULL) else bytes(each) for each in values], pa.string())
        return pa.ExtensionArray.from_storage(kind, texts)
    if types.is_temporal(kind) or types.is_floating(kind):
        return cast(string_array(values) if types.is_temporal(kind) else pa.array(values, pa.float64()), kind)
    if not types.is_nested(kind):
        return pa.array(values, kind)
    mask = pa.array([each is None for each in values], pa.bool_())
    if types.is_struct(kind):
        return pa.StructArray.from_arrays(_members(values, bool(mask.true_count), kind), fields=list(kind), mask=mask)
    bounds = pa.array(accumulate((len(each or ()) for each in values), initial=0), pa.int32())
    inside = list(chain.from_iterable(filter(None, values)))
    if types.is_map(kind):
        items = _array([item for each in filter(None, values) for item in each.values()], kind.item_type)
        return pa.MapArray.from_arrays(
            bounds, cast(pa.array(inside, pa.string()), kind.key_type), items, kind, mask=mask
        )
    return pa.ListArray.from_arrays(
        bounds, _array(inside, kind.value_type), pa.list_(kind.value_field), mask=mask
    ).cast(kind)
