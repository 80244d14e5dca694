"""A copy of the drawn tables, which either a job or the oracle writes."""

from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa

from offsets.loader import Loader
from tests.differential.ddl import create_table, list_stored_columns
from tests.differential.definitions import Write
from tests.differential.oracle import RowWriter, apply_records, create_version_table
from tests.support.world import unique


class TableSet(ExitStack):
    """One copy of `tables` in `database`, under new names."""

    def __init__(self, database, tables, field_types, initial_records):
        super().__init__()
        self.database, self.field_types = database, field_types
        self.tables = {unique("t"): table for table in tables}
        for name, table in self.tables.items():
            self.enter_context(create_table(database, name, table))
            self.enter_context(create_version_table(database, name, table))
            appender = RowWriter(database, name, replace(table, write=Write("append")), field_types)
            apply_records(database, [appender], initial_records)

    def apply_oracle(self, records, database=None):
        """Write `records` with plain SQL. Returns the indexes of the refused records."""
        database = database or self.database
        writers = [RowWriter(database, name, table, self.field_types) for name, table in self.tables.items()]
        return apply_records(database, writers, records)

    def read_rows(self):
        return [self.database.read_rows(name, list_stored_columns(table)) for name, table in self.tables.items()]

    def build_handler(self, on_error):
        handlers = [self.build_table_handler(name, table, on_error) for name, table in self.tables.items()]

        def write_tables(batch):
            for handler in handlers:
                handler(batch)

        return write_tables

    def build_table_handler(self, name, table, on_error):
        write = table.write
        if write.method == "loader":
            return Loader(name, write.key, on_error == "dead_letter")
        schema = pa.schema((field, column_type.frame_type) for field, column_type in self.field_types.items())
        used_fields = {*(column.name for column in table.columns), write.latest_by, write.delete_when}
        dropped_fields = [field for field in schema.names if field not in used_fields or field in write.omitted_columns]

        def write_table(batch):
            frame = batch.json(schema, on_error=on_error).drop_columns(dropped_fields)
            if write.method == "append":
                batch.append(frame, name, on_error=on_error)
            else:
                batch.upsert(
                    frame,
                    name,
                    key=write.key,
                    merge=write.merge,
                    latest_by=write.latest_by or (),
                    delete_when=write.delete_when,
                    on_match=write.on_match,
                    on_error=on_error,
                )

        return write_table
