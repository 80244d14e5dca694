"""The expected result of table writes: plain SQL, one record at a time. It imports nothing from `offsets`."""

import json
from contextlib import contextmanager

import pyarrow as pa

from tests.differential.definitions import VERSION


class RefusedRecordError(Exception):
    """The record breaks a documented rule that the database does not enforce."""


def apply_records(database, writers, records):
    """Write each record with all of `writers` or with none. Returns the indexes of the refused records."""
    refused_indexes = []
    for index, record in enumerate(records):
        try:
            with database.open_savepoint():
                for writer in writers:
                    writer.write_record(record)
        except Exception as error:
            if not isinstance(error, RefusedRecordError) and not database.is_refusal(error):
                raise
            refused_indexes.append(index)
    return refused_indexes


def has_json_type(value, frame_type):
    """Whether the JSON text `value` is of the type that `batch.json` requires for `frame_type`."""
    parsed = json.loads(value)
    if parsed is None or frame_type == pa.json_():
        return True
    if pa.types.is_integer(frame_type):
        return type(parsed) is int and -(2**63) <= parsed < 2**63
    if pa.types.is_floating(frame_type) or pa.types.is_decimal(frame_type):
        return type(parsed) in (int, float)
    return type(parsed) is (bool if pa.types.is_boolean(frame_type) else str)


@contextmanager
def create_version_table(database, name, table):
    """The table in which `RowWriter` keeps each version that it has applied, with the key's own equality."""
    if not table.write.latest_by:
        yield
        return
    key = ", ".join(f"{column} {table.get_column(column).type.base_declaration}" for column in table.key)
    database.execute(f"CREATE TABLE {name}_versions ({key}, {VERSION} bigint, is_delete boolean)")
    try:
        yield
    finally:
        database.execute(f"DROP TABLE {name}_versions")


class RowWriter:
    """Applies `table.write` to the table `name`. `field_types` maps each field of a record to its `ColumnType`."""

    def __init__(self, database, name, table, field_types):
        self.database, self.name, self.table, self.write = database, name, table, table.write
        self.field_types = field_types

    def write_record(self, record):
        literals = self.decode_record(record)
        if not self.write.key:
            self.insert_row(self.select_stored(literals))
            return
        required = (*self.write.key, *filter(None, [self.write.latest_by]))
        if any(record.get(name, record.get(name.upper(), "null")) == "null" for name in required):
            raise RefusedRecordError
        is_delete = bool(self.write.delete_when) and record.get(self.write.delete_when) == "true"
        key_literals = {name: literals[name] for name in self.write.key}
        values = self.select_stored(key_literals if is_delete else literals)
        same_key = " AND ".join(f"{name} = {self.format_cast(name, literals[name])}" for name in self.write.key)
        is_current = "TRUE"
        if self.write.latest_by:
            is_current = self.record_version(key_literals, same_key, literals[VERSION], is_delete)
            if is_current is None:
                return
        if is_delete:
            self.database.execute(f"DELETE FROM {self.name} WHERE {same_key} AND {is_current}")
        elif not self.database.fetch_value(f"EXISTS (SELECT 1 FROM {self.name} WHERE {same_key})"):
            self.insert_row(values)
        elif self.write.on_match == "update":
            self.update_rows(values, same_key, is_current)

    def decode_record(self, record):
        """The SQL literal of each field. A frame has null for an absent field; the loader leaves the field out."""
        if not isinstance(record, dict):
            raise RefusedRecordError
        if self.write.method == "loader":
            fields = {name.lower(): value for name, value in record.items() if self.table.get_column(name.lower())}
            if record and not fields:
                raise RefusedRecordError
        else:
            fields = {name: record.get(name, "null") for name in self.field_types}
        if not all(has_json_type(value, self.field_types[name].frame_type) for name, value in fields.items()):
            raise RefusedRecordError
        literals = {name: self.database.format_literal(value, self.field_types[name]) for name, value in fields.items()}
        for name, literal in literals.items():
            if pa.types.is_timestamp(self.field_types[name].frame_type):
                self.database.fetch_value(f"CAST({literal} AS timestamptz) IS NULL")
        return literals

    def select_stored(self, literals):
        """The literals that go to a column, each of which must be a value of the column's type."""
        names = [name for name in literals if self.table.get_column(name) and name not in self.write.omitted_columns]
        for name in names:
            condition = self.field_types[name].lossless_condition.format(value=literals[name])
            if not self.database.fetch_value(f"{self.format_cast(name, literals[name])} IS NULL OR {condition}"):
                raise RefusedRecordError
        return {name: literals[name] for name in names}

    def format_cast(self, name, literal):
        if self.database.dialect == "sqlite":
            return literal
        declaration = self.field_types[name].base_declaration
        # An explicit cast to char(n) truncates, whereas an assignment raises an error.
        if declaration == "char(3)":
            return f"bpchar(CAST({literal} AS bpchar), 7, false)"
        return f"CAST({literal} AS {declaration.partition(' COLLATE')[0]})"

    def record_version(self, key_literals, same_key, version, is_delete):
        """SQL that is true where the row is not stale, or None if the row is older than an earlier delete."""
        versions = f"{self.name}_versions"
        newer = f"SELECT 1 FROM {versions} WHERE {same_key} AND {VERSION} > {version}"
        if self.write.delete_when and self.database.fetch_value(f"EXISTS ({newer} AND is_delete)"):
            return None
        is_stored = self.table.get_column(VERSION) is not None
        if self.write.delete_when or not is_stored:
            row = ", ".join([*key_literals.values(), version, str(is_delete)])
            self.database.execute(f"INSERT INTO {versions} VALUES ({row})")
        if is_stored:
            return f"({VERSION} IS NULL OR {VERSION} <= {version})"
        return "FALSE" if self.database.fetch_value(f"EXISTS ({newer})") else "TRUE"

    def insert_row(self, values):
        content = f"({', '.join(values)}) VALUES ({', '.join(values.values())})" if values else "DEFAULT VALUES"
        self.database.execute(f"INSERT INTO {self.name} {content}")

    def update_rows(self, values, same_key, is_current):
        assignments = []
        for name, literal in values.items():
            rule, new = self.write.merge.get(name, "latest"), self.format_cast(name, literal)
            if name in self.write.key or rule == "keep":
                continue
            expression = {
                "sum": self.database.format_sum(name, new, self.field_types[name]),
                "min": f"CASE WHEN {name} IS NULL OR {new} < {name} THEN {new} ELSE {name} END",
                "max": f"CASE WHEN {name} IS NULL OR {new} > {name} THEN {new} ELSE {name} END",
                "coalesce": f"CASE WHEN {is_current} THEN COALESCE({new}, {name}) ELSE {name} END",
                "latest": f"CASE WHEN {is_current} THEN {new} ELSE {name} END",
            }[rule]
            assignments.append(f"{name} = {expression}")
        accumulates = {"sum", "min", "max"} & set(self.write.merge.values())
        if assignments:
            condition = same_key if accumulates else f"{same_key} AND {is_current}"
            self.database.execute(f"UPDATE {self.name} SET {', '.join(assignments)} WHERE {condition}")
