"""The writes of one handler call to the store's database, and the check of its deferred constraints."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from sqlalchemy import Connection

from offsets.engines import Records
from offsets.errors import BatchError, ConfigError
from offsets.model import REPLAY_SUFFIX
from offsets.sifting import Reason
from offsets.sinks.appending import append_frame
from offsets.sinks.frames import describe_unnamed_refusal, is_spark, select_coordinates, to_arrow
from offsets.sinks.reducing import KeyedChanges, group_numbers, has_repeats
from offsets.sinks.table import Table, open_table, quoted
from offsets.sinks.upsert import Upsert
from offsets.sinks.versions import KeyVersions
from offsets.sinks.writing import Append, TableWrite
from offsets.stores import Transaction
from offsets.stores.sql.transaction import SqlTransaction

if TYPE_CHECKING:
    from offsets.dead_letters import DeadLetters


class DatabaseOutputs:
    """`immediate_constraints` outlives the call: the deferred ones, as SQL, that the next call checks at each write."""

    def __init__(
        self,
        job: str,
        records: Records,
        transaction: Transaction,
        dead_letters: DeadLetters,
        immediate_constraints: set[str],
    ) -> None:
        if not isinstance(transaction, SqlTransaction):
            raise ConfigError(
                "A group store has no database, so connection, append, upsert and stage cannot commit with it. "
                "Make the database the store instead: store='postgresql://...'."
            )
        self._job, self._records, self._transaction = job, records, transaction
        self._dead_letters, self._immediate_constraints = dead_letters, immediate_constraints
        # One for each write. None stands for a table that is unknown.
        self._written_tables: list[str | None] = []
        self._unfinished_write: TableWrite | None = None
        # Those to tables with deferred constraints.
        self._deferred_writes: list[tuple[Table, pa.Table, TableWrite]] = []

    def lend_connection(self) -> Connection:
        """For the handler's own SQL, which may write any record."""
        self._finish_write()
        self._note_unknown_write()
        return self._transaction.connection

    def append(self, frame: Any, name: str, use_dead_letters: bool, spare_columns: set[str]) -> None:
        open_target = partial(self.open_table, name)
        staging = is_spark(frame) and self._records.is_spread_out and self._transaction.staging()
        if staging and not (table := open_target()).has_deferred_constraints and staging.append(frame, table):
            self._note_unknown_write()
        elif collected := append_frame(frame, open_target, use_dead_letters, self._records.count, spare_columns):
            rows, table = collected
            on_refusal = self._dead_letters.note_output(rows, table.full_name)
            self._apply_write(table, rows, Append(table, rows, on_refusal if use_dead_letters else None))
        else:
            self._note_unknown_write()

    def upsert(self, frame: Any, name: str, changes: KeyedChanges, use_dead_letters: bool) -> None:
        rows = to_arrow(frame)
        if use_dead_letters and select_coordinates(rows) is None:
            raise ConfigError("upsert with on_error='dead_letter' needs the columns _topic, _partition and _offset.")
        table = self.open_table(name)
        on_refusal = self._dead_letters.note_output(rows, table.full_name)
        open_versions = partial(KeyVersions, self._transaction.database, self._job.removesuffix(REPLAY_SUFFIX), table)
        write = Upsert(table, rows, changes, on_refusal if use_dead_letters else None, self._records, open_versions)
        self._apply_write(table, rows, write)

    def check_deferred_constraints(self) -> bool:
        """Before anything is published. False if the attempt is void, and the next checks them at each write."""
        self._finish_write()
        failure = self._transaction.check_deferred_constraints()
        if failure is None:
            return True
        # Only Postgres has them, and other stores should not pay for importing its driver.
        from offsets.stores.sql.postgres_errors import describe_error

        name = failure.diag.constraint_name
        has_orphans = [
            write.refuse_orphans(key)
            for table, _, write in self._deferred_writes
            for key in table.get_rules().foreign_keys
            if key.name == name
        ]
        if any(has_orphans) and not self._dead_letters.has_refusals():
            raise describe_unnamed_refusal(Reason(f"violates the foreign key constraint {name}"))
        if not any(has_orphans) and (constraints := self._choose_immediate(name) - self._immediate_constraints):
            self._immediate_constraints |= constraints
            return False
        if self._dead_letters.has_refusals():
            return True
        raise BatchError(
            f"The database refused the batch's writes: {describe_error(failure)}. No position moved. "
            "Correct the handler or the deferred constraint."
        )

    def _choose_immediate(self, name: str | None) -> set[str]:
        """Only where a check after each row gives the verdict that a batch of that one record would get."""
        if len(self._written_tables) == 1 and any(
            _has_one_row_per_record(rows) for _, rows, _ in self._deferred_writes
        ):
            return {"ALL"}
        for table, _, _ in self._deferred_writes:
            rules = table.get_rules()
            # A later write may add the missing parent.
            parents = {key.parent for key in rules.foreign_keys if key.name == name}
            has_fixed_parent = parents and None not in self._written_tables and parents.isdisjoint(self._written_tables)
            if name and (has_fixed_parent or name in (index.name for index in rules.unique_indexes)):
                return {f"{table.schema}.{quoted(name)}"}
        return set()

    def open_table(self, name: str) -> Table:
        self._finish_write()
        table = open_table(self._transaction.connection, name)
        if self._immediate_constraints:
            with table.translate_errors():
                for constraint in self._immediate_constraints:
                    table.execute(f"SET CONSTRAINTS {constraint} IMMEDIATE")
        return table

    def _apply_write(self, table: Table, rows: pa.Table, write: TableWrite) -> None:
        self._written_tables.append(table.name)
        write.start_write()
        # The attempt will be rolled back, so the accepted rows matter only if it uses the database again.
        will_roll_back = self._dead_letters.has_refusals() and not self._dead_letters.has_conflicts()
        if will_roll_back and None not in self._written_tables:
            self._unfinished_write = write
        else:
            write.finish_write()
        if table.has_deferred_constraints:
            self._deferred_writes.append((table, rows, write))

    def _finish_write(self) -> None:
        write, self._unfinished_write = self._unfinished_write, None
        if write:
            write.finish_write()

    def _note_unknown_write(self) -> None:
        self._written_tables.append(None)
        self._dead_letters.note_output(None)


def _has_one_row_per_record(rows: pa.Table) -> bool:
    coordinates = select_coordinates(rows)
    return coordinates is not None and not has_repeats(group_numbers(coordinates, coordinates.column_names))
