"""Postgres tables, written by COPY."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pgpq import ArrowToPostgresBinaryEncoder

from offsets.arrays import Mask, as_array, as_mask, get_storage, is_list, map_elements
from offsets.errors import BatchError, ConfigError, OffsetsError, UnavailableError
from offsets.sifting import Refused
from offsets.sinks import postgres_catalog, postgres_loops
from offsets.sinks.columns import Column, sql_type
from offsets.sinks.rules import Rules, describe_violation
from offsets.sinks.table import POSITION, RowRefusal, RowStatements, Table, format_names, quoted, spellings
from offsets.stores.sql.postgres_errors import describe_error, is_row_fault, is_transient

# A binary array names the type of its elements, and pgpq knows only these.
_BINARY_ARRAYS = {
    "boolean[]",
    "smallint[]",
    "integer[]",
    "bigint[]",
    "real[]",
    "double precision[]",
    "text[]",
}
_BYTES_PER_WRITE = 512 << 10
_INSUFFICIENT_PRIVILEGE = "42501"


class PostgresTable(Table):
    temporary_schema, until_commit, truncate = "pg_temp", "ON COMMIT DROP", "TRUNCATE"
    # As COPY does, take the given value for an identity column.
    overriding = "OVERRIDING SYSTEM VALUE"
    has_arrays = True

    def look_up(self, table: str) -> bool:
        names = [".".join(quoted(part) for part in meaning if part) for meaning in spellings(table)]
        if (name := self.connection.scalar(postgres_catalog.FIND_NAME, {"names": names})) is None:
            return False
        # Binary COPY trusts the types, so they are read under a lock. Unlike LOCK TABLE, parsing needs no privilege.
        self.execute(f"PREPARE offsets_lock AS SELECT FROM ONLY {name}; DEALLOCATE offsets_lock")
        # Another table may have been renamed into place during the wait.
        found = self.connection.execute(postgres_catalog.FIND_TABLE, {"names": names}).first()
        if found is None or found.name != name:
            raise self._describe_concurrent_change()
        self._found, self.name, self.schema = found, found.name, found.schema
        self.full_name = f"{found.schema}.{quoted(found.relname)}"
        self.can_load, self.has_deferred_constraints = found.can_load, found.defers
        self.sees_new_commits = found.sees_new_commits
        self._described = postgres_catalog.read_columns(self.connection, found)
        self.columns = list(self._described)
        if not self.sees_new_commits:
            self._check_types()
        return True

    def read_rules(self) -> Rules:
        return postgres_catalog.read_rules(self.connection, self._found, self._described.values())

    def lock_for_upsert(self, is_key_unique: bool) -> None:
        # Jobs take turns, so that they neither deadlock nor miss each other's key versions.
        self.execute(f"SELECT pg_advisory_xact_lock(hashtextextended('offsets upsert', {self._found.oid:d}))")
        if is_key_unique or self._found.relkind == "f":
            return
        if not self.sees_new_commits:
            raise ConfigError(
                f"Above READ COMMITTED, upsert cannot see the rows that other writers add to {self.name}. "
                "Create a unique index on the key, or give the store the isolation level READ COMMITTED."
            )
        self.execute(f"LOCK TABLE {self.name} IN SHARE ROW EXCLUSIVE MODE")

    def load(self, columns: Sequence[Column], rows: pa.Table) -> None:
        statement = f"COPY {self.name} ({format_names(columns)}) FROM STDIN"
        arrays = [as_array(rows[column.name]) for column in columns]
        binary = [_convert_for_binary_copy(*pair) for pair in zip(arrays, columns, strict=True)]
        is_binary = self.driver.info.encoding == "utf-8" and all(values is not None for values in binary)
        arrays = binary if is_binary else [map_elements(values, _format_time) for values in arrays]
        rows = pa.table(arrays, names=[column.name for column in columns])
        batches = rows.to_batches(max(1, _BYTES_PER_WRITE * len(rows) // max(1, rows.nbytes)))
        with self.driver.cursor() as cursor, cursor.copy(statement + (" (FORMAT BINARY)" if is_binary else "")) as copy:
            if is_binary:
                encoder = ArrowToPostgresBinaryEncoder(rows.schema)
                copy.write(encoder.write_header())
                for batch in batches:
                    copy.write(_encode_batch(encoder, batch))
                copy.write(encoder.finish())
            else:
                for batch in batches:
                    for row in zip(*(values.to_pylist() for values in batch.columns), strict=True):
                        copy.write_row(row)

    def apply_row_by_row(self, source: Table, row_count: int, statements: RowStatements) -> Iterator[RowRefusal]:
        return postgres_loops.apply_row_by_row(self, source, row_count, statements)

    def find_unparsable(self, columns: Sequence[Column], rows: pa.Table) -> Iterator[RowRefusal]:
        for column in columns:
            values = get_storage(rows[column.name].combine_chunks())
            if column.is_parsed and values.type == pa.string():
                with suppress(Refused), self.savepoint():
                    yield from list(postgres_loops.find_unparsable(self, column, values))

    def find_unstorable(self, column: Column, values: pa.Array) -> Iterator[tuple[Mask, str]]:
        values = get_storage(values)
        if values.type != pa.string():
            return
        # Scanning the bytes at once is many times faster than searching each value.
        if not np.frombuffer(values.buffers()[2] or b"", np.uint8).all():
            yield as_mask(pc.match_substring(values, "\0")), "text cannot hold NUL"
        if column.max_length is not None:
            yield as_mask(pc.greater(pc.utf8_length(values), column.max_length)), "the text is too long"

    def get_hash_inputs(self, column: Column, values: pa.Array) -> list[Any]:
        source = self.load_temporary([column], pa.table({column.name: values}))
        hashed = f"hash_record_extended(ROW({quoted(column.name)}), 0)"
        return list(self.execute(f"SELECT {hashed} FROM {source.name} ORDER BY {POSITION.name}").scalars())

    def declared_type(self, kind: pa.DataType) -> str:
        if is_list(kind) and not pa.types.is_nested(kind.value_type):
            return f"{self.declared_type(kind.value_type)}[]"
        return sql_type(kind)

    def describe_refusal(self, error: Any) -> Refused | None:
        if not is_row_fault(error):
            return None
        diagnostics = error.diag
        names = diagnostics.constraint_name, diagnostics.column_name
        return Refused(*describe_violation(error.sqlstate or "22000", *names, diagnostics.message_primary))

    def translate_error(self, error: Any) -> OffsetsError:
        cause = describe_error(error)
        if is_transient(error):
            return UnavailableError(
                f"The database did not complete a write to {self.name}: {cause}. Check that it is up, that nothing "
                "holds the table's locks, and that statement_timeout is long enough for a batch."
            )
        if error.sqlstate == _INSUFFICIENT_PRIVILEGE:
            advice = (
                "Grant the store's user INSERT on the table and TEMPORARY on the database; "
                "upsert also needs SELECT, UPDATE and, with delete_when, DELETE."
            )
        else:
            advice = "Check the table's definition, and the database's log."
        return BatchError(f"The database refused a write to {self.name}: {cause}. No position moved. {advice}")

    def _check_types(self) -> None:
        """A query reads the catalog as of the transaction's snapshot, while the parser reads the newest."""
        typed = (f"pg_typeof((NULL::{self.full_name}).{quoted(column.name)})::oid" for column in self.columns)
        if list(self.execute(f"SELECT {', '.join(typed)}").one()) != [row.atttypid for row in self._described.values()]:
            raise self._describe_concurrent_change()

    def _describe_concurrent_change(self) -> UnavailableError:
        return UnavailableError(f"The table {self.name} was altered or replaced while the batch waited for its lock.")


def _encode_batch(encoder: Any, batch: pa.RecordBatch) -> Any:
    try:
        return encoder.write_batch(batch)
    except (ValueError, OverflowError) as error:
        raise Refused("a value is out of range for its column", str(error)) from None


def _format_time(values: pa.Array) -> pa.Array:
    """Python's datetime holds only the years 1 to 9999, which a time zone offset can leave."""
    if not (pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)):
        return values
    return pc.replace_substring_regex(values.cast(pa.string()), "^0000(.*)", r"0001\1 BC")


def _convert_for_binary_copy(values: pa.Array, column: Column) -> pa.Array | None:
    """`values` in a type that pgpq encodes as the column expects; None if only Postgres can parse them."""
    kind = values.type
    if column.is_array:
        flat = is_list(kind) and not is_list(kind.value_type)
        return values if flat and column.base_type in _BINARY_ARRAYS else None
    if column.base_type == "jsonb":
        # The binary form of jsonb is a version byte, then the text.
        return pc.binary_join_element_wise("\x01", values.storage, "")
    if pa.types.is_decimal(kind):
        return values if pa.types.is_decimal128(kind) and kind.scale >= 0 else None
    return get_storage(values) if kind == column.kind else None
