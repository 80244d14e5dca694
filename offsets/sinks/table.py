"""A table of the store's database, inside the batch's transaction: what each dialect provides for writing it."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

import pyarrow as pa
from sqlalchemy import Connection, exc

from offsets.arrays import Mask, create_range
from offsets.errors import ConfigError, OffsetsError
from offsets.sifting import Cause, OnRefusal, Reason, Refused
from offsets.sinks.columns import Column
from offsets.sinks.rules import FOREIGN_KEY_VIOLATION, Rules

# Our own columns in temporary tables. Rows are applied in the order of POSITION, which counts from zero.
POSITION = Column("offsets_position", "bigint", pa.int64())
# The index into `RowStatements.inserts`.
INSERT_NUMBER = Column("offsets_insert", "bigint", pa.int64())
# Equal for the rows of one key.
KEY_NUMBER = Column("offsets_key", "bigint", pa.int64())
IS_DELETE = Column("offsets_delete", "boolean", pa.bool_())


class RowStatements(NamedTuple):
    """SQL fragments that apply one row, `new`, to the table, whose rows are `stored`."""

    # The columns of each form of INSERT.
    inserts: Sequence[Sequence[Column]] = ()
    # With no key, every row is inserted.
    key: Sequence[Column] = ()
    assignments: str = ""
    update_condition: str = "TRUE"
    delete_condition: str = "TRUE"
    is_key_unique: bool = False
    max_rows_per_key: int = 1

    @property
    def same_key(self) -> str:
        # SQLite compares with the collation of the left side.
        return f"({format_names(self.key, 'stored.')}) = ({format_names(self.key, 'new.')})" if self.key else ""


class RowRefusal(NamedTuple):
    position: int
    reason: Reason
    sqlstate: str = ""
    constraint: str = ""

    @property
    def cause(self) -> Cause:
        """Of a row that was applied after others."""
        return Cause.MISSING_PARENT if self.sqlstate == FOREIGN_KEY_VIOLATION else Cause.OTHER_ROWS


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def format_names(columns: Sequence[Column], alias: str = "") -> str:
    return ", ".join(alias + quoted(column.name) for column in columns)


def spellings(table: str) -> list[tuple[str | None, str]]:
    """What `table` may mean, as (schema, name): the text as it stands first, then as SQL would read it."""
    meanings: list[tuple[str | None, str]] = []
    for text in (table, table.replace('"', "") if '"' in table else table.lower()):
        schema, dot, name = text.partition(".")
        meanings += [(schema, name)] * bool(dot and schema and name) + [(None, text)]
    return meanings


class Table(ABC):
    """A table as it is defined now; it is looked up anew for each write."""

    # Quoted, ready for a statement.
    name: str
    schema: str
    # The same, whatever the spelling and the search path.
    full_name: str
    columns: list[Column]
    temporary_schema: str
    until_commit = overriding = ""
    # The statement that empties a temporary table.
    truncate = "DELETE FROM"
    sum = "COALESCE({stored} + {new}, {stored}, {new})"
    has_arrays = False
    # False if `load` would fail on, or bypass, a view, a policy or a rewrite rule.
    can_load = True
    has_deferred_constraints = False
    # False if the transaction keeps its first snapshot.
    sees_new_commits = True

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.driver: Any = connection.connection.driver_connection
        self._driver_errors = (connection.dialect.loaded_dbapi.Error, exc.DBAPIError)
        self._rules: Rules | None = None

    @abstractmethod
    def look_up(self, table: str) -> bool:
        """Set `name`, `schema`, `full_name` and `columns`, if the table exists."""

    @abstractmethod
    def read_rules(self) -> Rules: ...

    @abstractmethod
    def load(self, columns: Sequence[Column], rows: pa.Table) -> None:
        """Insert rows that have been fitted to `columns`."""

    @abstractmethod
    def apply_row_by_row(self, source: Table, row_count: int, statements: RowStatements) -> Iterator[RowRefusal]:
        """Apply the rows of the temporary table `source` one by one. A refused row leaves no trace."""

    @abstractmethod
    def describe_refusal(self, error: Any) -> Refused | None:
        """None unless a driver's error is the fault of a row."""

    @abstractmethod
    def translate_error(self, error: Any) -> OffsetsError:
        """For a driver's error that is not the fault of a row."""

    @abstractmethod
    def declared_type(self, kind: pa.DataType) -> str:
        """The column type that suits Arrow's `kind`."""

    @abstractmethod
    def find_unstorable(self, column: Column, values: pa.Array) -> Iterator[tuple[Mask, str]]:
        """Fitted values that this database is known to refuse or change, and why."""

    @abstractmethod
    def get_hash_inputs(self, column: Column, values: pa.Array) -> list[Any]:
        """Plain Python values that are equal wherever the database takes `values` for equal."""

    def find_unparsable(self, columns: Sequence[Column], rows: pa.Table) -> Iterator[RowRefusal]:
        """Some or all of the rows that hold a value which its column's type refuses."""
        return iter(())

    def lock_for_upsert(self, is_key_unique: bool) -> None:  # noqa: B027
        """Until the commit, exclude the writers that could make an upsert miss a row."""

    def get_rules(self) -> Rules:
        self._rules = self._rules or self.read_rules()
        return self._rules

    def execute(self, statement: str) -> Any:
        return self.connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    def append(self, rows: pa.Table, on_refusal: OnRefusal | None = None) -> None:
        """Without `on_refusal`, a refused row is raised."""
        from offsets.sinks.writing import Append

        Append(self, rows, on_refusal).write_rows()

    def format_insert(self, columns: Sequence[Column], source: str = "", values: str = "") -> str:
        """`source` is the FROM clause, and all after it, that gives the rows as `new`."""
        if not columns:
            return f"INSERT INTO {self.name} DEFAULT VALUES"
        values = values or format_names(columns, "new.")
        return f"INSERT INTO {self.name} ({format_names(columns)}) {self.overriding} SELECT {values} {source}"

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """If a row is at fault, undoes the block and raises `Refused`."""
        self.execute("SAVEPOINT offsets_write")
        try:
            yield
        except (*self._driver_errors, Refused, UnicodeError) as error:
            if isinstance(error, UnicodeError):
                refusal: Refused | None = Refused("the database's encoding cannot hold the text")
            else:
                refusal = error if isinstance(error, Refused) else self.describe_refusal(getattr(error, "orig", error))
            if refusal is None:
                raise
            self.execute("ROLLBACK TO offsets_write")
            self.execute("RELEASE offsets_write")
            raise refusal from None
        self.execute("RELEASE offsets_write")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        # No cause is attached, since a traceback would print the driver's message, which can quote a row.
        try:
            yield
        except self._driver_errors as error:
            raise self.translate_error(getattr(error, "orig", error)) from None

    def create_temporary(self, columns: Sequence[Column], is_indexed: bool = False) -> Table:
        """An empty table with the types and collations of `columns`, and none of their constraints.

        It is reused by the next call with the same arguments, so that a batch holds few locks.
        """
        definitions = [f"{quoted(column.name)} {column.base_type} {column.collation}" for column in columns]
        if is_indexed:
            definitions.append(f"PRIMARY KEY ({POSITION.name})")
        definition = ", ".join(definitions)
        table = copy(self)
        table.name = f"{self.temporary_schema}.offsets_rows_{hashlib.sha256(definition.encode()).hexdigest()[:16]}"
        table.columns = list(columns)
        self.execute(f"CREATE TEMPORARY TABLE IF NOT EXISTS {table.name} ({definition}) {self.until_commit}")
        self.execute(f"{self.truncate} {table.name}")
        return table

    def load_temporary(self, columns: Sequence[Column], rows: pa.Table, is_indexed: bool = False) -> Table:
        """A temporary table of `rows`, numbered by `POSITION`."""
        table = self.create_temporary([*columns, POSITION], is_indexed)
        table.load(table.columns, rows.append_column(POSITION.name, create_range(len(rows))))
        return table


def _create_table_object(connection: Connection) -> Table:
    """One of the connection's dialect, not yet looked up."""
    if connection.dialect.name == "postgresql":
        from offsets.sinks.postgres import PostgresTable

        return PostgresTable(connection)
    from offsets.sinks.sqlite import SqliteTable

    return SqliteTable(connection)


def stage_rows(connection: Connection, name: str, rows: pa.Table) -> None:
    table = _create_table_object(connection)
    table.name = name
    definition = ", ".join(f"{quoted(field.name)} {table.declared_type(field.type)}" for field in rows.schema)
    with table.translate_errors():
        table.execute(f"DROP TABLE IF EXISTS {table.temporary_schema}.{name}")
        table.execute(f"CREATE TEMPORARY TABLE {name} ({definition}) {table.until_commit}")
    open_table(connection, name).append(rows)


def open_table(connection: Connection, name: str) -> Table:
    table = _create_table_object(connection)
    table.name = name
    with table.translate_errors():
        if not isinstance(name, str) or not name or "\0" in name or not table.look_up(name):
            raise ConfigError(
                f"The store's database has no table {name!r}. Create it, or correct the name (schema.table works too)."
            )
    return table
