"""Decides whether an upsert in bulk gives the result of one statement for each row. In doubt, the answer is no."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from offsets.arrays import as_mask
from offsets.sinks.columns import Column
from offsets.sinks.comparing import find_key_numbers
from offsets.sinks.rules import Check, ForeignKey, UniqueIndex
from offsets.sinks.table import KEY_NUMBER, Table
from offsets.sinks.upsert_sql import UpsertSql


class BulkEquivalence:
    """`merges` has every written column; those of the key are "keep". `writes` are the rows that are no deletes."""

    def __init__(self, table: Table, sql: UpsertSql, merges: Mapping[Column, str], has_versions: bool) -> None:
        self._table, self._sql, self._has_versions = table, sql, has_versions
        self._rules = table.get_rules()
        self._columns = {column.name: column for column in merges}
        self._merges = {column.name: how for column, how in merges.items() if column not in sql.key}
        self.is_key_unique = self._rules.is_unique([column.name for column in sql.key])
        self.cross_key_indexes = self._rules.find_cross_key_indexes([column.name for column in sql.key], self._columns)

    def are_keys_independent(self, writes: pa.Table) -> bool:
        """Whether the order between the rows of different keys is irrelevant."""
        if self._rules.is_opaque or self._rules.has_self_reference:
            return False
        return not any(self._may_conflict(index, writes) for index in self.cross_key_indexes)

    def are_sums_commutative(self, rows: pa.Table) -> bool:
        """Whether sums, minima and maxima are exact, and no constraint depends on which row comes first."""
        rules = self._rules
        if rules.is_opaque or rules.has_unlisted_checks or rules.checks or rules.foreign_keys or self.cross_key_indexes:
            return False
        is_exact = all(column.equals_as_arrow for column in self._columns.values())
        return is_exact and not self._lacks_required_value(rows)

    def can_reduce(self, writes: pa.Table, has_deletes: bool) -> bool:
        """Whether one change can stand for all rows of a key."""
        merges = set(self._merges.values())
        # The rows before a delete could overflow a sum.
        if has_deletes and "sum" in merges:
            return False
        # Which of the rows count would depend on the stored version.
        if self._has_versions and ("coalesce" in merges or self._sql.absent_flags):
            return False
        has_exact_key = all(column.equals_as_arrow for column in self._sql.key)
        if self._has_versions and has_deletes and not (merges <= {"latest"} and has_exact_key):
            return False
        return not (self._rules.has_unlisted_checks or self._lacks_required_value(writes) or self._may_violate(writes))

    def _may_conflict(self, index: UniqueIndex, writes: pa.Table) -> bool:
        """Whether a row has a value of `index` that belongs to another key, in the batch or in the table."""
        if not (
            self.is_key_unique and index.is_plain and self._shows_all_states(index.columns)
        ) or "sum" in self._get_merges(index.columns):
            return True
        columns = [self._columns[name] for name in index.columns]
        if any(column.has_default and column.name in self._sql.absent_flags for column in columns):
            return True
        loaded = list(dict.fromkeys([*self._sql.key, *columns]))
        rows = writes.select([*(column.name for column in loaded), KEY_NUMBER.name]).drop_null()
        if not len(rows):
            return False
        values, keys = find_key_numbers(self._table, columns, rows), rows[KEY_NUMBER.name].to_numpy()
        owners = np.empty(values.max() + 1, np.int64)
        owners[values] = keys
        if (owners[values] != keys).any():
            return True
        source = self._table.load_temporary(loaded, rows)
        return bool(self._table.execute(self._sql.format_conflict_query(source, columns)).scalar())

    def _lacks_required_value(self, writes: pa.Table) -> bool:
        for name, column in self._columns.items():
            if column.is_required and writes[name].null_count:
                is_null = as_mask(writes[name].is_null())
                if column.has_default and (flag := self._sql.absent_flags.get(name)):
                    is_null = is_null & ~as_mask(writes[flag.name])
                if is_null.any():
                    return True
        return False

    def _may_violate(self, writes: pa.Table) -> bool:
        """Whether a constraint might refuse a row that a later row replaces. Raises `Refused` if a type does."""
        candidates: list[Check | ForeignKey] = [*self._rules.checks, *self._rules.foreign_keys]
        constraints = [
            constraint for constraint in candidates if not self._columns.keys().isdisjoint(constraint.columns)
        ]
        if not all(map(self._can_query, constraints)):
            return True
        names = {name for constraint in constraints for name in constraint.columns}
        if "sum" in self._get_merges(list(names)):
            names.update(column.name for column in self._sql.key)
        columns = [column for name, column in self._columns.items() if name in names or column.is_parsed]
        if not columns or not len(writes):
            return False
        if len(columns) == 1 and columns[0].equals_as_arrow:
            writes = pa.table({columns[0].name: writes[columns[0].name].unique()})
        source = self._table.load_temporary(columns, writes)
        return bool(constraints and self._table.execute(self._sql.format_violation_query(source, constraints)).scalar())

    def _can_query(self, constraint: Check | ForeignKey) -> bool:
        if not self._shows_all_states(constraint.columns):
            return False
        columns = [self._columns[name] for name in constraint.columns]
        # A window function would round the running total in another order.
        has_inexact_sum = any(
            self._merges.get(column.name) == "sum" and not column.equals_as_arrow for column in columns
        )
        # It would also add each change once for every stored row of its key.
        has_inexact_sum |= "sum" in self._get_merges(constraint.columns) and not self.is_key_unique
        # The first row of a new key would insert the default.
        has_default = any(column.has_default and column.name in self._sql.absent_flags for column in columns)
        return not (has_inexact_sum or has_default) and (isinstance(constraint, Check) or constraint.is_readable)

    def _shows_all_states(self, names: Sequence[str]) -> bool:
        """Whether each combination that these columns can take is in one row, with running totals for sums."""
        if not self._columns.keys() >= set(names):
            return False
        if len(names) == 1:
            return True
        merges = self._get_merges(names)
        is_uniform = merges in ({"latest"}, {"sum"}, {"keep"}, set())
        is_mixed_in_step = merges == {"latest", "sum"} and not self._has_versions
        return (is_uniform or is_mixed_in_step) and self._sql.absent_flags.keys().isdisjoint(names)

    def _get_merges(self, names: Sequence[str]) -> set[str]:
        return {self._merges[name] for name in names if name in self._merges}
