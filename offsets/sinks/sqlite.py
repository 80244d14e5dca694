"""SQLite tables. SQLite would store any value anywhere, so the declared types are enforced here."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import text

from offsets.arrays import Mask, as_mask, get_storage
from offsets.errors import BatchError, OffsetsError
from offsets.sifting import Refused
from offsets.sinks.columns import ANY_DECIMAL, AS_GIVEN, Column, sql_type
from offsets.sinks.rules import Rules, UniqueIndex
from offsets.sinks.table import (
    INSERT_NUMBER,
    IS_DELETE,
    POSITION,
    RowRefusal,
    RowStatements,
    Table,
    format_names,
    quoted,
    spellings,
)

# The first that the declared type contains.
_KINDS = {
    "BOOL": pa.bool_(),
    "JSON": pa.json_(),
    "UUID": pa.uuid(),
    "INT": pa.int64(),
    "CHAR|CLOB|TEXT": pa.string(),
    "BLOB|BYTEA": pa.binary(),
    "REAL|FLOA|DOUB": pa.float64(),
    "TIMESTAMP|DATETIME": pa.timestamp("us"),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "NUMERIC|DECIMAL": ANY_DECIMAL,
}
_COLUMNS = text("SELECT * FROM pragma_table_info(:name, :schema)")
_INDEXES = text("""
    SELECT i.name AS index_name, i.partial, c.name, c.coll
    FROM pragma_index_list(:name, :schema) i, pragma_index_xinfo(i.name, :schema) c WHERE i."unique" AND c.key""")
# Two texts that only this collation takes for equal.
_COLLATION_SAMPLES = {"NOCASE": "'a' UNION SELECT 'A'", "RTRIM": "'a' UNION SELECT 'a '"}
# SQLite has no catalog of these.
_UNLISTED_CHECKS = re.compile(r"\b(CHECK|REFERENCES|AS|STRICT)\b", re.IGNORECASE)
_OPAQUE_CLAUSES = re.compile(r"\bON\s+CONFLICT\b|\bCOLLATE\W+(?!NOCASE|RTRIM|BINARY)\w", re.IGNORECASE)


def _kind(declared: str) -> pa.DataType | None:
    if sized := re.fullmatch(r"(?:NUMERIC|DECIMAL)\s*\((\d+)\s*(?:,\s*(\d+))?\)", declared):
        return pa.decimal128(min(38, int(sized[1])), int(sized[2] or 0))
    return next((kind for words, kind in _KINDS.items() if re.search(words, declared)), AS_GIVEN)


def _number(value: object) -> int | float:
    """SQLite keeps a decimal as an integer or a double."""
    try:
        exact = Decimal(str(value))
        is_integer = exact == exact.to_integral_value() and -(2**63) <= exact < 2**63
        number = int(exact) if is_integer else float(exact)
    except (ArithmeticError, ValueError):
        raise Refused("a value for a numeric column is not a number") from None
    if Decimal(str(number)) != exact:
        raise Refused("SQLite cannot hold all the digits of a number")
    return number


def _stored(values: pa.Array, column: Column) -> list[Any]:
    plain: list[Any] = (values.cast(pa.string()) if pa.types.is_temporal(values.type) else values).to_pylist()
    if values.type == pa.json_():
        try:
            for document in filter(lambda each: each is not None, plain):
                msgspec.json.decode(document, type=msgspec.Raw)
        except (ValueError, RecursionError):
            raise Refused(f"the value for the column {column.name} is not JSON") from None
    if values.type == pa.uuid():
        return [value and str(value) for value in plain]
    if pa.types.is_decimal(values.type) or values.type == pa.uint64() or column.kind == ANY_DECIMAL:
        return [None if value is None else _number(value) for value in plain]
    return plain


def _normalize_value(value: object) -> object:
    """Coarser than each built-in collation and each numeric comparison."""
    try:
        return float(str(value)) + 0.0
    except ValueError:
        return str(value).lower().rstrip()


class SqliteTable(Table):
    temporary_schema = "temp"
    # A plus would turn an integer that overflows into a double.
    sum = "(SELECT sum(part) FROM (SELECT {stored} AS part UNION ALL SELECT {new}))"

    def look_up(self, table: str) -> bool:
        schemas = {None, *self.connection.exec_driver_sql("SELECT name FROM pragma_database_list").scalars()}
        for schema, name in (meaning for meaning in spellings(table) if meaning[0] in schemas):
            self._location = {"name": name, "schema": schema}
            if described := self.connection.execute(_COLUMNS, self._location).all():
                self.name = ".".join(quoted(part) for part in (schema, name) if part)
                self.schema = quoted(schema or "main")
                self.full_name = f"{self.schema}.{quoted(name)}".lower()
                catalog = f"SELECT type, sql FROM {self.schema}.sqlite_master"
                found = self.connection.exec_driver_sql(f"{catalog} WHERE tbl_name = ? COLLATE NOCASE", (name,))
                self._definitions = {row.type: row.sql for row in found}
                self._primary_key = [row.name for row in described if row.pk]
                self.columns = [self._create_column(row) for row in described]
                return True
        return False

    def read_rules(self) -> Rules:
        indexed: dict[str, list[Any]] = {}
        for row in self.connection.execute(_INDEXES, self._location):
            indexed.setdefault(row.index_name, []).append(row)
        collations = {(column.name, column.collation or "COLLATE BINARY") for column in self.columns}
        # An INTEGER PRIMARY KEY has no index.
        indexes = [UniqueIndex("primary key", self._primary_key, True)] if self._primary_key else []
        for name, rows in indexed.items():
            compared = [row.name for row in rows if (row.name, f"COLLATE {row.coll.upper()}") in collations]
            indexes.append(UniqueIndex(name, compared, len(compared) == len(rows) and not rows[0].partial))
        definition = self._definitions.get("table", "")
        parents = self.connection.execute(
            text('SELECT lower("table") FROM pragma_foreign_key_list(:name, :schema)'), self._location
        )
        has_self_reference = str(self._location["name"]).lower() in parents.scalars().all()
        is_plain = definition and "trigger" not in self._definitions and not _OPAQUE_CLAUSES.search(definition)
        return Rules(
            unique_indexes=indexes,
            is_opaque=has_self_reference or not is_plain,
            has_unlisted_checks=bool(_UNLISTED_CHECKS.search(definition)),
            has_sequence=any(self._is_row_id(column.name, column.declared) for column in self.columns),
        )

    def load(self, columns: Sequence[Column], rows: pa.Table) -> None:
        statement = f"INSERT INTO {self.name} ({format_names(columns)}) VALUES ({', '.join('?' * len(columns))})"
        for batch in rows.to_batches(10_000):
            stored = (_stored(batch[column.name], column) for column in columns)
            self.driver.executemany(statement, zip(*stored, strict=True))

    def apply_row_by_row(self, source: Table, row_count: int, statements: RowStatements) -> Iterator[RowRefusal]:
        target, same_key = f"{self.name} AS stored", statements.same_key
        key = format_names(statements.key)
        one_row = f"FROM {source.name} AS new WHERE new.{POSITION.name} = :position"
        inserts = [self.format_insert(columns, one_row) for columns in statements.inserts]
        search = f"SELECT 1 FROM {target} WHERE {same_key}"
        update = f"UPDATE {target} SET {statements.assignments} {one_row} AND {same_key}"
        delete = f"DELETE FROM {target} WHERE ({key}) IN (SELECT {key} {one_row})"
        execute = self.driver.execute

        def apply_row(row: dict[str, int], insert: str, is_delete: bool) -> None:
            if is_delete:
                execute(f"{delete} AND EXISTS (SELECT 1 {one_row} AND {statements.delete_condition})", row)
            elif not (same_key and execute(f"SELECT 1 {one_row} AND EXISTS ({search})", row).fetchall()):
                execute(insert, row)
            elif statements.assignments:
                execute(f"{update} AND {statements.update_condition}", row)

        flag = IS_DELETE.name if same_key else "FALSE"
        for position, number, is_delete in execute(
            f"SELECT {POSITION.name}, {INSERT_NUMBER.name}, {flag} FROM {source.name} ORDER BY 1"
        ).fetchall():
            # Not `savepoint`, whose statements pass through SQLAlchemy and would cost more than the row.
            execute("SAVEPOINT offsets_row")
            try:
                apply_row({"position": position}, inserts[number], is_delete)
            except sqlite3.Error as error:
                if (refusal := self.describe_refusal(error)) is None:
                    raise
                execute("ROLLBACK TO offsets_row")
                yield RowRefusal(position, refusal.reason)
            execute("RELEASE offsets_row")

    def find_unstorable(self, column: Column, values: pa.Array) -> Iterator[tuple[Mask, str]]:
        if pa.types.is_floating(values.type):
            yield as_mask(pc.is_nan(values)), "SQLite would turn NaN into NULL"

    def get_hash_inputs(self, column: Column, values: pa.Array) -> list[Any]:
        return [_normalize_value(value) for value in get_storage(values).to_pylist()]

    def declared_type(self, kind: pa.DataType) -> str:
        # SQLite would read the other names as numeric, and turn some text into numbers.
        return {"jsonb": "json text", "uuid": "uuid text"}.get(declared := sql_type(kind), declared)

    def describe_refusal(self, error: Any) -> Refused | None:
        is_row_fault = isinstance(error, sqlite3.IntegrityError | sqlite3.DataError) or "integer overflow" in str(error)
        # ON CONFLICT ROLLBACK ends the whole transaction.
        if not is_row_fault or not self.driver.in_transaction:
            return None
        return Refused(*_describe_error(error))

    def translate_error(self, error: Any) -> OffsetsError:
        # The transaction holds the one write lock already, so no error is transient.
        cause = _describe_error(error)[0]
        return BatchError(
            f"The database refused a write to {self.name}: {cause}. No position moved. "
            "Check the table's definition, and the free space on its disk."
        )

    def _is_row_id(self, name: str, declared: str) -> bool:
        return self._primary_key == [name] and declared.upper() == "INTEGER"

    def _create_column(self, row: Any) -> Column:
        kind = _kind(row.type.upper())
        collation = self._find_collation(row.name)
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        return Column(
            row.name,
            row.type,
            kind,
            has_default=row.dflt_value is not None,
            collation=collation,
            is_required=bool(row.notnull) and not self._is_row_id(row.name, row.type),
            is_parsed=kind in (pa.json_(), AS_GIVEN) or pa.types.is_decimal(kind),
            equals_as_arrow=not (collation or kind in (ANY_DECIMAL, AS_GIVEN, pa.json_(), pa.float64())),
            sorts_as_arrow=is_number or (not collation and (kind == pa.string() or pa.types.is_temporal(kind))),
        )

    def _find_collation(self, column: str) -> str:
        """No pragma tells it, but a compound SELECT compares with the collation of its first column."""
        if "COLLATE" in self._definitions.get("table", "").upper():
            for name, samples in _COLLATION_SAMPLES.items():
                if (
                    len(self.execute(f"SELECT {quoted(column)} FROM {self.name} WHERE 0 UNION SELECT {samples}").all())
                    == 1
                ):
                    return f"COLLATE {name}"
        return ""


def _describe_error(error: Any) -> tuple[str, str]:
    """A summary and a detail. Only a trigger's message can quote a row."""
    if getattr(error, "sqlite_errorname", None) == "SQLITE_CONSTRAINT_TRIGGER":
        return "a trigger refused it", str(error)
    return str(error), ""
