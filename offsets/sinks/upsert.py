"""Upserts. The result is that of one statement for each row, in arrival order.

Where the table's rules show that the result is the same, the rows are first reduced to one change for each key.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import Indices, Mask, as_mask, find_running_maxima, is_text
from offsets.engines import Records
from offsets.errors import ConfigError, UnavailableError
from offsets.model import listed
from offsets.sifting import Cause, OnRefusal, Reason, Refused
from offsets.sinks.columns import Column
from offsets.sinks.comparing import find_key_numbers, find_ranks
from offsets.sinks.equivalence import BulkEquivalence
from offsets.sinks.merging import merge_rows
from offsets.sinks.ordering import OFFSET_NAMES, ArrivalOrder
from offsets.sinks.reducing import KeyedChanges, Reduction, as_names
from offsets.sinks.rules import UNIQUE_VIOLATION
from offsets.sinks.table import IS_DELETE, KEY_NUMBER, Table, format_names
from offsets.sinks.upsert_sql import SumForms, UpsertSql
from offsets.sinks.versions import KeyVersions
from offsets.sinks.writing import FRAME_INDEX, TableWrite

# Takes the key's columns, the version's, and whether the table stores the version.
OpenVersions = Callable[[Sequence[Column], Sequence[Column], bool], KeyVersions]
# Where the table does not store the version: the row is older than one that was applied before.
_IS_STALE = Column("offsets_stale", "boolean", pa.bool_())


class Upsert(TableWrite):
    def __init__(
        self,
        table: Table,
        frame: pa.Table,
        changes: KeyedChanges,
        on_refusal: OnRefusal | None,
        records: Records,
        open_versions: OpenVersions,
    ) -> None:
        changes.check_options(frame)
        # The flag and the columns that give the order need not be stored.
        stored = {column.name.lower() for column in table.columns}
        helpers = {*as_names(changes.delete_when), *changes.latest_by}
        names = [name for name in frame.column_names if name not in helpers or name.lower() in stored]
        super().__init__(table, frame, names, on_refusal)
        if missing := [name for name in (*changes.key, *changes.merge) if name not in self._matched]:
            raise ConfigError(f"The table {table.name} has no column {listed(missing)}, which key or merge names.")
        self._changes, self._open_versions = changes, open_versions
        self._order = ArrivalOrder(changes, list(self._matched), records)
        self._key = [self._matched[name] for name in changes.key]
        self._is_version_stored = self._matched.keys() >= set(changes.latest_by)
        # Offsets are comparable only within a partition, so they are not remembered as versions.
        has_versions = self._is_version_stored or changes.latest_by not in OFFSET_NAMES
        self._version = [self._get_version_column(name) for name in changes.latest_by if has_versions]
        self._merges = {
            column: "keep" if name in changes.key or changes.insert_only else changes.merge.get(name, "latest")
            for name, column in self._matched.items()
        }
        updated = {column: how for column, how in self._merges.items() if how != "keep"}
        self._sql = UpsertSql(table, self._key, updated, self._absent_flags, self._format_is_current())
        self._flags = [*self._absent_flags.values(), *([] if self._is_version_stored else [_IS_STALE])]
        with table.translate_errors():
            self._equivalence = BulkEquivalence(table, self._sql, self._merges, bool(self._version))
        self._is_key_unique = self._equivalence.is_key_unique

    def _get_version_column(self, name: str) -> Column:
        if name in self._matched:
            return self._matched[name]
        kind = _get_version_type(self._frame[name].type)
        return Column(f"offsets_version_{name}", str(kind), kind)

    def _format_is_current(self) -> str:
        if not self._version:
            return "TRUE"
        if not self._is_version_stored:
            return f"(NOT new.{_IS_STALE.name})"
        return f"COALESCE(({format_names(self._version, 'stored.')}) <= ({format_names(self._version, 'new.')}), TRUE)"

    def _prepare_rows(self) -> pa.Table:
        rows = self._fit_changes()
        if not len(rows):
            return rows
        self._table.lock_for_upsert(self._is_key_unique)
        if any(column.is_parsed for column in (*self._key, *self._version)):
            rows = self._drop_unparsable(rows)
        if not len(rows):
            return rows
        rows = rows.append_column(KEY_NUMBER.name, pa.array(find_key_numbers(self._table, self._key, rows)))
        self._judged_rows = self._drop_discarded(self._sort_by_arrival(rows))
        return self._judged_rows

    def _fit_changes(self) -> pa.Table:
        frame, changes = self._frame, self._changes
        is_delete = changes.find_deletes(frame)
        identifying = (*changes.key, *changes.latest_by)
        extra = {IS_DELETE.name: is_delete}
        for name, column in zip(changes.latest_by, self._version, strict=False):
            if name not in self._matched:
                extra[column.name] = frame[name].cast(column.kind)
        if is_delete.any():
            # A delete writes nothing, so its other values need not fit.
            writing = pa.array(np.arange(len(frame)), mask=is_delete)
            for name in self._matched.keys() - set(identifying):
                frame = frame.set_column(frame.schema.get_field_index(name), name, frame[name].take(writing))
        rows = self._fit_rows(frame, extra)
        for name in identifying:
            if frame[name].null_count:
                is_null = as_mask(frame[name].is_null())[rows[FRAME_INDEX].to_numpy()]
                rows = self._drop_where(rows, is_null, Reason(f"it {changes.describe_null(name)}"))
        return rows

    def _sort_by_arrival(self, rows: pa.Table) -> pa.Table:
        frame = self._frame if len(rows) == len(self._frame) else self._frame.take(rows[FRAME_INDEX])
        order = self._order.find_indices(frame, _get_groups(rows), self._equivalence.are_sums_commutative(rows))
        return rows if np.all(order[1:] > order[:-1]) else rows.take(order)

    def _drop_discarded(self, rows: pa.Table) -> pa.Table:
        """Without the rows that are older than a delete of their key."""
        is_discarded = is_stale = np.zeros(len(rows), bool)
        if self._version:
            versions = self._open_versions(self._key, self._version, self._is_version_stored)
            is_discarded, is_stale = versions.judge_rows(rows)
        self._keys_with_late_rows = set(_get_groups(rows)[is_discarded | is_stale].tolist())
        if not self._is_version_stored:
            rows = rows.append_column(_IS_STALE.name, pa.array(is_stale))
        return rows.filter(~is_discarded) if is_discarded.any() else rows

    def _find_writing_rows(self, rows: pa.Table) -> Mask:
        return ~as_mask(rows[IS_DELETE.name])

    def _get_assigned_columns(self) -> Collection[str]:
        if self._version or self._changes.insert_only:
            return []
        key = [column.name for column in self._key if column.equals_as_arrow]
        return [*key, *(column.name for column, how in self._merges.items() if how == "latest")]

    def _write_bulk(self, rows: pa.Table) -> bool:
        deletes, writes = _split_deletes(rows)
        if not self._equivalence.are_keys_independent(writes):
            return False
        sums = SumForms()
        if np.bincount(_get_groups(rows)).max() > 1:
            if not self._equivalence.can_reduce(writes, has_deletes=bool(len(deletes))):
                return False
            deletes, writes, sums = self._reduce(rows)
        parts = self._split_by_insert(writes) if len(writes) else []
        if parts is None:
            return False
        if len(deletes):
            identifying = [*self._key, *(self._version if self._is_version_stored else [_IS_STALE])]
            source = self._table.load_temporary(list(dict.fromkeys(identifying)), deletes)
            self._table.execute(self._sql.format_delete(source))
        for inserted, part in parts:
            # Apart, so that the rows which are known to be stale cannot make up the count of others.
            is_stale = as_mask(part[_IS_STALE.name]) if _IS_STALE in self._flags else np.zeros(len(part), bool)
            for changes in (part.filter(~is_stale), part.filter(is_stale)) if is_stale.any() else (part,):
                self._update_or_insert(changes, inserted, sums)
        return True

    def _update_or_insert(self, changes: pa.Table, inserted: Sequence[Column], sums: SumForms) -> None:
        table, sql = self._table, self._sql
        columns = [_as_list_column(column) if column.name in sums.listed else column for column in self._columns]
        source = table.load_temporary([*columns, *self._flags], changes)
        update = sql.format_update(source, sums)
        remaining_count = len(changes) - (table.execute(update).rowcount if update else 0)
        # Without a unique key one change may update several rows; the table is locked then.
        if remaining_count or not self._is_key_unique:
            remaining_count -= table.execute(sql.format_insert(source, inserted, sums)).rowcount
        # Both statements pass over a row that another writer commits between their snapshots.
        may_have_missed = update and remaining_count and self._is_key_unique
        if may_have_missed and table.execute(sql.format_stale_query(source)).scalar() < remaining_count:
            raise Refused("another writer added a key")

    def _reduce(self, rows: pa.Table) -> tuple[pa.Table, pa.Table, SumForms]:
        """The last delete of each key, and the one row to write after it."""
        is_current = self._find_current(rows, _get_groups(rows))
        if (is_stale_delete := as_mask(rows[IS_DELETE.name]) & ~is_current).any():
            rows, is_current = rows.filter(~is_stale_delete), is_current[~is_stale_delete]
        if not len(rows):
            return rows, rows, SumForms()
        reduction = Reduction(_get_groups(rows), as_mask(rows[IS_DELETE.name]))
        writes, sums = merge_rows(self._table, rows, reduction, self._merges, self._absent_flags, is_current)
        return rows.take(reduction.deletes), writes, sums

    def _find_current(self, rows: pa.Table, groups: Indices) -> Mask:
        """The rows that are not older than one before them."""
        if not self._version:
            return np.ones(len(rows), bool)
        if not self._is_version_stored:
            return ~as_mask(rows[_IS_STALE.name])
        ranks = find_ranks(self._table, self._version, rows)
        return np.asarray(ranks == find_running_maxima(ranks, groups))

    def _apply_sequentially(self, rows: pa.Table) -> None:
        statements = self._sql.create_row_statements()._replace(
            is_key_unique=self._is_key_unique, max_rows_per_key=int(np.bincount(_get_groups(rows)).max())
        )
        other_indexes = {index.name for index in self._equivalence.cross_key_indexes}
        is_remaining = as_mask(pc.is_in(self._judged_rows[FRAME_INDEX], rows[FRAME_INDEX].combine_chunks()))
        frame_indices, keys = rows[FRAME_INDEX].to_numpy(), _get_groups(rows)
        refused_keys = set(self._judged_rows.filter(~is_remaining)[KEY_NUMBER.name].to_pylist())
        for refusal in self._apply_row_by_row(rows, statements, [*self._flags, IS_DELETE, KEY_NUMBER]):
            is_same_key = refusal.sqlstate == UNIQUE_VIOLATION and refusal.constraint not in other_indexes
            if is_same_key and not self._table.sees_new_commits:
                raise UnavailableError(f"Another writer added a key to {self._table.name} after the batch's snapshot.")
            key = int(keys[refusal.position])
            is_misjudged = key in refused_keys and key in self._keys_with_late_rows
            refused_keys.add(key)
            cause = Cause.REFUSED_VERSION if is_misjudged else refusal.cause
            self._refuse_row(int(frame_indices[refusal.position]), refusal.reason, cause)


def _split_deletes(rows: pa.Table) -> tuple[pa.Table, pa.Table]:
    is_delete = as_mask(rows[IS_DELETE.name])
    return (rows.filter(is_delete), rows.filter(~is_delete)) if is_delete.any() else (rows[:0], rows)


def _get_groups(rows: pa.Table) -> Indices:
    return np.asarray(rows[KEY_NUMBER.name])


def _get_version_type(kind: pa.DataType) -> pa.DataType:
    """One type for the same versions from any engine."""
    if pa.types.is_dictionary(kind):
        return _get_version_type(kind.value_type)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("ns" if kind.unit == "ns" else "us", "UTC")
    if pa.types.is_signed_integer(kind) or pa.types.is_null(kind):
        return pa.int64()
    if pa.types.is_decimal(kind):
        return pa.decimal256(76, 37)
    return pa.string() if is_text(kind) else kind


def _as_list_column(column: Column) -> Column:
    return Column(column.name, f"{column.base_type}[]", column.kind, is_array=True)
