"""The SQL of an upsert. A change is the row `new`, and the table's row of its key is `stored`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa

from offsets.sinks.columns import Column
from offsets.sinks.reducing import ACCUMULATING
from offsets.sinks.rules import Check, ForeignKey
from offsets.sinks.table import POSITION, RowStatements, Table, format_names, quoted
from offsets.sinks.violations import format_violation

# `stored` is on the left, since SQLite compares with the collation of that side.
_MERGES = {
    "min": "CASE WHEN {stored} IS NULL OR {stored} > {new} THEN {new} ELSE {stored} END",
    "max": "CASE WHEN {stored} IS NULL OR {stored} < {new} THEN {new} ELSE {stored} END",
    "coalesce": "COALESCE({new}, {stored})",
    "latest": "{new}",
}
# Each column holds a list of a key's values, for the database to add up in order.
_SUM_OF_LIST = "(SELECT sum(part) FROM unnest({list}) AS part)"


@dataclass(frozen=True)
class SumForms:
    """How the sums of a key's rows were reduced, by column name."""

    # As lists, where adding them first would round differently or Arrow cannot add them.
    listed: Sequence[str] = ()
    # How far a running total of mixed signs can be from the stored value.
    magnitudes: Sequence[tuple[str, int | Decimal]] = ()


@dataclass(frozen=True)
class UpsertSql:
    table: Table
    key: Sequence[Column]
    # Each column that an update assigns, with its merge.
    merges: Mapping[Column, str]
    absent_flags: Mapping[str, Column]
    # The condition that `new` is not older than `stored`.
    is_current: str

    def create_statements(self, sums: SumForms = SumForms()) -> RowStatements:
        # A late row is stale as a state, but its amounts still count.
        accumulates = any(how in ACCUMULATING for how in self.merges.values())
        assignments = []
        for column, how in self.merges.items():
            stored, value = f"stored.{quoted(column.name)}", self._format_merge(column, how, sums)
            if flag := self.absent_flags.get(column.name):
                value = f"CASE WHEN new.{flag.name} THEN {stored} ELSE {value} END"
            if accumulates and how not in ACCUMULATING and self.is_current != "TRUE":
                value = f"CASE WHEN {self.is_current} THEN {value} ELSE {stored} END"
            assignments.append(f"{quoted(column.name)} = {value}")
        return RowStatements(
            key=self.key,
            assignments=", ".join(assignments),
            update_condition="TRUE" if accumulates else self.is_current,
            delete_condition=self.is_current,
        )

    def create_row_statements(self) -> RowStatements:
        """A row from which every assigned column is absent updates nothing, so it fires no trigger in any batch."""
        statements = self.create_statements()
        flags = [self.absent_flags[column.name] for column in self.merges if column.name in self.absent_flags]
        if not flags or len(flags) < len(self.merges):
            return statements
        all_absent = " AND ".join(f"new.{flag.name}" for flag in flags)
        return statements._replace(update_condition=f"({statements.update_condition} AND NOT ({all_absent}))")

    def format_delete(self, source: Table) -> str:
        statements = self.create_statements()
        delete = (
            f"DELETE FROM {self.table.name} AS stored "
            f"WHERE ({format_names(self.key, 'stored.')}) IN (SELECT {format_names(self.key)} FROM {source.name})"
        )
        if self.is_current == "TRUE":
            return delete
        change = f"SELECT 1 FROM {source.name} AS new WHERE {statements.same_key} AND {self.is_current}"
        return f"{delete} AND EXISTS ({change})"

    def format_update(self, source: Table, sums: SumForms) -> str | None:
        """Like `format_insert`, for a `source` with one row for each key."""
        statements = self.create_statements(sums)
        if not statements.assignments:
            return None
        return (
            f"UPDATE {self.table.name} AS stored SET {statements.assignments} FROM {source.name} AS new "
            f"WHERE {statements.same_key} AND {statements.update_condition}"
        )

    def format_insert(self, source: Table, columns: Sequence[Column], sums: SumForms) -> str:
        """Not ON CONFLICT, which needs a unique index and checks NOT NULL on omitted columns even for an update."""
        values = ", ".join(
            (_SUM_OF_LIST if column.name in sums.listed else "{list}").format(list=f"new.{quoted(column.name)}")
            for column in columns
        )
        stored_row = f"SELECT 1 FROM {self.table.name} AS stored WHERE {self.create_statements().same_key}"
        order = f"ORDER BY new.{POSITION.name}" if self.table.get_rules().has_sequence else ""
        return self.table.format_insert(
            columns, f"FROM {source.name} AS new WHERE NOT EXISTS ({stored_row}) {order}", values
        )

    def format_stale_query(self, source: Table) -> str:
        """Counts the changes that an update passes over for their version."""
        statements = self.create_statements()
        return (
            f"SELECT count(*) FROM {source.name} AS new JOIN {self.table.name} AS stored ON {statements.same_key} "
            f"WHERE NOT {statements.update_condition}"
        )

    def format_violation_query(self, source: Table, constraints: Sequence[Check | ForeignKey]) -> str:
        """Counts the changes that violate a constraint, once each sum is replaced by its running total."""
        running = {column.name for column, how in self.merges.items() if how == "sum"}
        running &= {name for constraint in constraints for name in constraint.columns}
        states = source.name
        if running:
            window = f"PARTITION BY {format_names(self.key, 'new.')} ORDER BY new.{POSITION.name}"
            values = [
                f"CAST({self.table.sum.format(stored=f'stored.{name}', new=f'sum(new.{name}) OVER ({window})')} "
                f"AS {column.base_type}) AS {name}"
                if column.name in running
                else f"new.{name}"
                for column in source.columns
                for name in [quoted(column.name)]
            ]
            join = f"LEFT JOIN {self.table.name} AS stored ON {self.create_statements().same_key}"
            states = f"(SELECT {', '.join(values)} FROM {source.name} AS new {join})"
        queries = (f"SELECT 1 FROM {states} AS new WHERE {format_violation(constraint)}" for constraint in constraints)
        return f"SELECT count(*) FROM ({' UNION ALL '.join(queries)}) AS violations"

    def format_conflict_query(self, source: Table, unique: Sequence[Column]) -> str:
        """Counts the changes whose values in the columns `unique` are stored under another key."""
        same_values = f"({format_names(unique, 'stored.')}) = ({format_names(unique, 'new.')})"
        return (
            f"SELECT count(*) FROM {source.name} AS new JOIN {self.table.name} AS stored ON {same_values} "
            f"WHERE NOT COALESCE({self.create_statements().same_key}, FALSE)"
        )

    def _format_merge(self, column: Column, how: str, sums: SumForms) -> str:
        stored, new = f"stored.{quoted(column.name)}", f"new.{quoted(column.name)}"
        if how != "sum":
            return _MERGES[how].format(stored=stored, new=new)
        if column.name in sums.listed:
            return _SUM_OF_LIST.format(list=f"array_prepend(CAST({stored} AS {column.base_type}), {new})")
        total = self.table.sum.format(stored=stored, new=new)
        if column.kind and pa.types.is_decimal128(column.kind):
            # SQLite adds decimals as doubles.
            total = f"ROUND({total}, {column.kind.scale})"
        if magnitude := dict(sums.magnitudes).get(column.name):
            # Fails if a running total could have overflowed, which only the rows one by one can tell.
            bound = self.table.sum.format(stored=f"abs({stored})", new=f"{Decimal(magnitude):f}")
            total = f"CASE WHEN CAST({bound} AS {column.base_type or 'integer'}) >= 0 THEN {total} END"
        return total
