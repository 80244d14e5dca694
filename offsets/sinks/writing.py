"""Writes a frame with the result of applying its rows one by one, in bulk wherever that gives the same result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from offsets.arrays import Indices, Mask, as_mask, create_range
from offsets.sifting import Cause, OnRefusal, Reason, Refused, sift
from offsets.sinks.columns import Column, describe_column, fit, match_columns
from offsets.sinks.frames import ABSENT, refused_row
from offsets.sinks.reducing import group_numbers
from offsets.sinks.rules import FOREIGN_KEY_VIOLATION, NOT_NULL_VIOLATION, Check, ForeignKey, describe_violation
from offsets.sinks.table import INSERT_NUMBER, POSITION, RowRefusal, RowStatements, Table
from offsets.sinks.violations import find_violations

# Each fitted row's index in the frame.
FRAME_INDEX = "offsets_frame_index"
# Past this, a bulk statement for each set of absent columns costs more than the rows one by one.
_MAX_BULK_INSERTS = 32


class TableWrite(ABC):
    """One call of `append` or `upsert`. Its `rows` are fitted, under the names of the table's columns."""

    def __init__(self, table: Table, frame: pa.Table, names: Sequence[str], on_refusal: OnRefusal | None) -> None:
        self._table, self._frame, self._on_refusal = table, frame, on_refusal
        # By the frame's names. A column that is absent from every row is simply left out.
        self._matched: dict[str, Column] = {}
        # By the table's names, the flag of each column that is absent from some rows.
        self._absent_flags: dict[str, Column] = {}
        self._absent_masks: dict[str, Mask] = {}
        present = [name for name in names if not name.startswith(ABSENT)]
        for name, column in match_columns(present, table.columns, table.name).items():
            if ABSENT + name in frame.column_names:
                if (is_absent := as_mask(frame[ABSENT + name])).all():
                    continue
                flag = Column(f"offsets_absent_{len(self._absent_flags)}", "boolean", pa.bool_())
                self._absent_flags[column.name], self._absent_masks[flag.name] = flag, is_absent
            self._matched[name] = column
        self._columns = list(self._matched.values())
        self._are_values_parsed = self._is_written = self._may_retry_bulk = False

    def write_rows(self) -> None:
        self.start_write()
        self.finish_write()

    def start_write(self) -> None:
        """Write all rows in bulk, or else refuse those that queries can find. `finish_write` writes the others."""
        with self._table.translate_errors():
            self._rows = rows = self._prepare_rows()
            self._is_written = not len(rows) or self._try_bulk(rows)
            if not self._is_written:
                self._rows = self._drop_violations(self._drop_unparsable(rows))
                self._may_retry_bulk = len(self._rows) < len(rows)

    def finish_write(self) -> None:
        if self._is_written or not len(self._rows):
            return
        with self._table.translate_errors():
            if not (self._may_retry_bulk and self._try_bulk(self._rows)):
                self._apply_sequentially(self._rows)

    def refuse_orphans(self, key: ForeignKey) -> bool:
        """After all writes, refuse the rows that violate a deferred foreign key. Returns whether there are any."""
        if not (key.is_readable and set(key.columns) <= set(self._get_assigned_columns())):
            return False
        with self._table.translate_errors():
            return len(self._drop_violating_rows(self._rows, [key], Cause.DEFERRED_KEY)) < len(self._rows)

    @abstractmethod
    def _prepare_rows(self) -> pa.Table:
        """The fitted rows, in the order in which they apply."""

    @abstractmethod
    def _write_bulk(self, rows: pa.Table) -> bool:
        """False, with nothing written, if the result could differ from that of the rows one by one."""

    @abstractmethod
    def _get_assigned_columns(self) -> Collection[str]:
        """Those in which the table gets a row's own value, whatever it held before."""

    @abstractmethod
    def _apply_sequentially(self, rows: pa.Table) -> None: ...

    def _find_writing_rows(self, rows: pa.Table) -> Mask:
        return np.ones(len(rows), bool)

    def _try_bulk(self, rows: pa.Table) -> bool:
        try:
            with self._table.savepoint():
                return self._write_bulk(rows)
        except Refused:
            return False

    def _refuse_row(self, frame_index: int, reason: Reason, cause: Cause) -> None:
        reason = reason._replace(summary=f"does not fit the table {self._table.name}: {reason.summary}")
        if self._on_refusal is None:
            raise refused_row(self._frame, frame_index, reason.summary)
        self._on_refusal(frame_index, reason, cause)

    def _drop_refused(
        self, rows: pa.Table, refusals: Mapping[int, Reason], cause: Cause = Cause.OWN_VALUES
    ) -> pa.Table:
        """`refusals` are by position in `rows`."""
        if not refusals:
            return rows
        frame_indices = rows[FRAME_INDEX].to_numpy()
        for position in sorted(refusals):
            self._refuse_row(int(frame_indices[position]), refusals[position], cause)
        is_kept = np.ones(len(rows), bool)
        is_kept[list(refusals)] = False
        return rows.filter(is_kept)

    def _drop_where(self, rows: pa.Table, is_refused: Mask, reason: Reason) -> pa.Table:
        return self._drop_refused(rows, dict.fromkeys(np.flatnonzero(is_refused).tolist(), reason))

    def _drop_by_bisection(self, rows: pa.Table, attempt: Callable[[int, int], object]) -> pa.Table:
        is_kept = np.ones(len(rows), bool)
        for position, reason in sift(attempt, 0, len(rows)):
            # Refused at once, so that a frame whose every row is bad is not searched to its end.
            self._refuse_row(rows[FRAME_INDEX][position].as_py(), reason, Cause.OWN_VALUES)
            is_kept[position] = False
        return rows if is_kept.all() else rows.filter(is_kept)

    def _fit_rows(self, frame: pa.Table, extra: Mapping[str, pa.Array | Mask]) -> pa.Table:
        """`frame` has the rows of the caller's frame. The `extra` columns are carried along."""
        values = {column.name: frame[name] for name, column in self._matched.items()}
        rows = pa.table({**values, **self._absent_masks, **extra, FRAME_INDEX: create_range(len(frame))})
        for column in self._columns if len(rows) else ():
            rows = self._fit_column(rows, column)
        return rows

    def _fit_column(self, rows: pa.Table, column: Column) -> pa.Table:
        values = rows[column.name].combine_chunks()
        try:
            fitted = fit(values, column)
        except Refused:
            rows = self._drop_by_bisection(rows, lambda start, stop: fit(values[start:stop], column))
            fitted = fit(rows[column.name], column)
        rows = rows.set_column(rows.schema.get_field_index(column.name), column.name, fitted)
        refusals: dict[int, Reason] = {}
        for is_refused, cause in self._table.find_unstorable(column, fitted):
            refusals |= dict.fromkeys(
                np.flatnonzero(is_refused).tolist(), Reason(f"{describe_column(column)}: {cause}")
            )
        return self._drop_refused(rows, refusals)

    def _drop_unparsable(self, rows: pa.Table) -> pa.Table:
        """Without the rows that hold a value which its column's type refuses; the rest can be loaded."""
        if self._are_values_parsed:
            return rows
        self._are_values_parsed = True

        def load_rows(loaded: pa.Table) -> None:
            with self._table.savepoint():
                self._table.load_temporary(columns, loaded)

        # Binary times and the like can be out of range too.
        columns = [
            column for column in self._columns if column.is_parsed or pa.types.is_temporal(rows[column.name].type)
        ]
        try:
            if columns:
                load_rows(rows)
            return rows
        except Refused:
            found = {refusal.position: refusal.reason for refusal in self._table.find_unparsable(columns, rows)}
            remaining = self._drop_refused(rows, found)
        return self._drop_by_bisection(remaining, lambda start, stop: load_rows(remaining[start:stop]))

    def _drop_violations(self, rows: pa.Table) -> pa.Table:
        """Without the rows that a constraint refuses for their own values. Finding them takes no subtransactions."""
        rules, assigned = self._table.get_rules(), self._get_assigned_columns()
        if rules.is_opaque:
            return rows
        for column in self._columns:
            if column.is_required and column.name in assigned:
                is_null = as_mask(rows[column.name].is_null()) & self._find_complete_rows(rows, [column.name])
                rows = self._drop_where(rows, is_null, describe_violation(NOT_NULL_VIOLATION, None, column.name))
        checks = [check for check in rules.checks if set(check.columns) <= set(assigned)]
        rows = self._drop_violating_rows(rows, checks, Cause.OWN_VALUES)
        keys = [key for key in rules.foreign_keys if key.is_readable and set(key.columns) <= set(assigned)]
        return self._drop_violating_rows(rows, [key for key in keys if not key.is_deferred], Cause.MISSING_PARENT)

    def _drop_violating_rows(self, rows: pa.Table, constraints: Sequence[Check | ForeignKey], cause: Cause) -> pa.Table:
        if not constraints or not len(rows):
            return rows
        refusals: dict[int, Reason] = {}
        try:
            with self._table.savepoint():
                for constraint, positions, reason in find_violations(self._table, self._columns, rows, constraints):
                    is_judged = self._find_complete_rows(rows, constraint.columns)
                    refusals = dict.fromkeys(positions[is_judged[positions]].tolist(), reason) | refusals
        except Refused:
            # A check raised an error for some row, which applying the rows will name.
            return rows
        return self._drop_refused(rows, refusals, cause)

    def _find_complete_rows(self, rows: pa.Table, names: Collection[str]) -> Mask:
        """Those that write a value to each of the columns."""
        is_complete = self._find_writing_rows(rows)
        for name in set(names) & self._absent_flags.keys():
            is_complete = is_complete & ~as_mask(rows[self._absent_flags[name].name])
        return is_complete

    def _plan_inserts(self, rows: pa.Table) -> tuple[Indices, list[list[Column]]]:
        """For each row an index into the column lists. An absent column is left out, so that it takes its default."""
        flags = {
            column.name: self._absent_flags[column.name].name
            for column in self._columns
            if column.has_default and column.name in self._absent_flags
        }
        if not flags:
            return np.zeros(len(rows), np.int64), [self._columns]
        numbers = group_numbers(rows, list(flags.values()))
        samples = rows.select(list(flags.values())).take(np.unique(numbers, return_index=True)[1]).to_pylist()
        omitted = [{name for name, flag in flags.items() if sample[flag]} for sample in samples]
        return numbers, [[column for column in self._columns if column.name not in names] for names in omitted]

    def _split_by_insert(self, rows: pa.Table) -> list[tuple[list[Column], pa.Table]] | None:
        """The rows of each column list; None if writing them list by list could change the result."""
        numbers, inserts = self._plan_inserts(rows)
        if not all(inserts) or len(inserts) > _MAX_BULK_INSERTS:
            return None
        if len(inserts) == 1:
            return [(inserts[0], rows)]
        rules = self._table.get_rules()
        if rules.is_opaque or rules.has_sequence or rules.has_self_reference:
            return None
        return [(columns, rows.filter(numbers == number)) for number, columns in enumerate(inserts)]

    def _apply_row_by_row(
        self, rows: pa.Table, statements: RowStatements, flags: Sequence[Column]
    ) -> Iterator[RowRefusal]:
        numbers, inserts = self._plan_inserts(rows)
        loaded = rows.append_column(INSERT_NUMBER.name, pa.array(numbers))
        source = self._table.load_temporary([*self._columns, *flags, INSERT_NUMBER], loaded, is_indexed=True)
        return self._table.apply_row_by_row(source, len(rows), statements._replace(inserts=inserts))


class Append(TableWrite):
    def __init__(self, table: Table, frame: pa.Table, on_refusal: OnRefusal | None) -> None:
        super().__init__(table, frame, frame.column_names, on_refusal)

    def _prepare_rows(self) -> pa.Table:
        return self._fit_rows(self._frame, {})

    def _get_assigned_columns(self) -> Collection[str]:
        return [column.name for column in self._columns]

    def _write_bulk(self, rows: pa.Table) -> bool:
        table, parts = self._table, self._split_by_insert(rows)
        for columns, part in parts or ():
            if table.can_load:
                table.load(columns, part)
            else:
                source = table.load_temporary(columns, part)
                table.execute(table.format_insert(columns, f"FROM {source.name} AS new ORDER BY new.{POSITION.name}"))
        return parts is not None

    def _apply_sequentially(self, rows: pa.Table) -> None:
        """As in one statement, a row may reference a later row of the frame, so it is tried again after that one."""
        has_self_reference = self._table.get_rules().has_self_reference
        while True:
            orphans: dict[int, Reason] = {}
            frame_indices = rows[FRAME_INDEX].to_numpy()
            for refusal in self._apply_row_by_row(rows, RowStatements(), flags=()):
                if has_self_reference and refusal.sqlstate == FOREIGN_KEY_VIOLATION:
                    orphans[refusal.position] = refusal.reason
                else:
                    self._refuse_row(int(frame_indices[refusal.position]), refusal.reason, refusal.cause)
            if len(orphans) in (0, len(rows)):
                self._drop_refused(rows, orphans, Cause.MISSING_PARENT)
                return
            rows = self._drop_violations(rows.take(list(orphans)))
            if not len(rows) or self._try_bulk(rows):
                return
