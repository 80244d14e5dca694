"""Creates a drawn table in either dialect."""

from contextlib import contextmanager

from tests.differential.column_types import BIGINT
from tests.differential.definitions import KEY, Column

UPDATE_COUNT = Column("update_count", BIGINT, default="0")
CHECK_OPERATORS = {"differs": "<>", "at_least": ">=", "at_most": "<="}


def list_stored_columns(table):
    return (*table.columns, UPDATE_COUNT) if table.has_constraint("counting_trigger") else table.columns


@contextmanager
def create_table(database, name, table):
    """Create `table` as `name`, and drop it with its referenced tables when the block ends."""
    names, clauses, key = [name], [], ", ".join(table.key)
    statements_after = [f"CREATE INDEX {name}_key ON {name} ({key})"] if table.key_index == "plain" else []
    for column in list_stored_columns(table):
        default = f" DEFAULT {database.format_literal(column.default, column.type)}" if column.default else ""
        clauses.append(f"{column.name} {column.type.declaration}{default}{' NOT NULL' * column.is_required}")
    if table.key_index == "primary":
        clauses.append(f"PRIMARY KEY ({key})")
    for index, constraint in enumerate(table.constraints):
        column, object_name = constraint.column, f"{name}_{index}"
        operand = database.format_literal(constraint.operand, column.type)
        match constraint.kind:
            case "unique":
                statements_after.append(f"CREATE UNIQUE INDEX {object_name} ON {name} ({column.name})")
            case "self_reference":
                clauses.append(f"FOREIGN KEY ({column.name}) REFERENCES {name} ({KEY})")
            case "foreign_key" | "deferred_foreign_key":
                create_referenced_table(database, object_name, constraint)
                names.append(object_name)
                timing = "" if constraint.kind == "foreign_key" else " DEFERRABLE INITIALLY DEFERRED"
                clauses.append(f"FOREIGN KEY ({column.name}) REFERENCES {object_name} (id){timing}")
            case "rejecting_trigger":
                statements_after += build_rejecting_trigger(database, name, f"NEW.{column.name} = {operand}")
            case "counting_trigger":
                statements_after += build_counting_trigger(database, name)
            case kind:
                clauses.append(f"CHECK ({column.name} {CHECK_OPERATORS[kind]} {operand})")
    for statement in (f"CREATE TABLE {name} ({', '.join(clauses)})", *statements_after):
        database.execute(statement)
    try:
        yield name
    finally:
        for table_name in names:
            database.execute(f"DROP TABLE {table_name}")


def create_referenced_table(database, name, constraint):
    column_type = constraint.column.type
    database.execute(f"CREATE TABLE {name} (id {column_type.declaration} PRIMARY KEY)")
    for value in column_type.values:
        if value != constraint.operand:
            literal = database.format_literal(value, column_type)
            database.execute(f"INSERT INTO {name} VALUES ({literal}) ON CONFLICT DO NOTHING")


def build_rejecting_trigger(database, name, condition):
    if database.dialect == "sqlite":
        action = f"WHEN {condition} BEGIN SELECT RAISE(ABORT, 'rejected'); END"
        return [f"CREATE TRIGGER {name}_{event} BEFORE {event} ON {name} {action}" for event in ("INSERT", "UPDATE")]
    return [
        "CREATE OR REPLACE FUNCTION reject_row() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN RAISE 'rejected' USING ERRCODE = '{database.trigger_sqlstate}'; END $$",
        f"CREATE TRIGGER reject_row BEFORE INSERT OR UPDATE ON {name} FOR EACH ROW WHEN ({condition}) "
        "EXECUTE FUNCTION reject_row()",
    ]


def build_counting_trigger(database, name):
    if database.dialect == "sqlite":
        return [
            f"CREATE TRIGGER {name}_count AFTER UPDATE ON {name} "
            f"BEGIN UPDATE {name} SET update_count = update_count + 1 WHERE rowid = NEW.rowid; END"
        ]
    return [
        "CREATE OR REPLACE FUNCTION count_update() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN NEW.update_count := OLD.update_count + 1; RETURN NEW; END $$",
        f"CREATE TRIGGER count_update BEFORE UPDATE ON {name} FOR EACH ROW EXECUTE FUNCTION count_update()",
    ]
