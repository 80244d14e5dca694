"""PL/pgSQL loops over a temporary table, for what only applying a row can tell. No row needs a round trip."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
from psycopg import sql
from sqlalchemy import exc

from offsets.sinks.columns import Column
from offsets.sinks.rules import UNIQUE_VIOLATION, describe_violation
from offsets.sinks.table import (
    INSERT_NUMBER,
    IS_DELETE,
    KEY_NUMBER,
    POSITION,
    RowRefusal,
    RowStatements,
    Table,
    quoted,
)
from offsets.stores.sql.postgres_errors import is_row_fault

# Keeps each statement short, for statement_timeout, and lets max_dead_letters stop a flood early.
_ROWS_PER_STATEMENT = 20_000
# Finding a row by its key passes every version that this transaction has made of it.
_MAX_ROW_VERSIONS_SCANNED = 100
_REFUSAL_COLUMNS = [
    POSITION,
    *(Column(name, "text", pa.string()) for name in ("state", "constraint_name", "column_name", "message")),
]

# A subtransaction runs up to the first row that fails. The rows before that one are then applied again, and it gets
# a second try, since a concurrent insert of its key also fails once.
_APPLY_ROWS = """
    DECLARE
        new {source}%ROWTYPE;
        next_position bigint := {start};
        stop_position bigint := {stop};
        failed_position bigint := -1;
        failed_constraint text;
        failed_column text;
        row_location tid;
        row_locations tid[];
        seqscan_setting text := current_setting('enable_seqscan');
        jit_setting text := current_setting('jit');
    BEGIN
        -- The plans are made once, perhaps while the table is still small.
        PERFORM set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true);
        WHILE next_position < {stop} LOOP
            BEGIN
                FOR new IN SELECT * FROM {source} AS source WHERE source.{position} >= next_position
                    AND source.{position} < stop_position ORDER BY source.{position}
                LOOP
                    {body}
                END LOOP;
                next_position := stop_position;
                stop_position := {stop};
            EXCEPTION WHEN {conditions} THEN
                row_locations := NULL;
                IF new.{position} = failed_position THEN
                    GET STACKED DIAGNOSTICS failed_constraint = CONSTRAINT_NAME, failed_column = COLUMN_NAME;
                    INSERT INTO {refusals}
                    VALUES (failed_position, SQLSTATE, failed_constraint, failed_column, SQLERRM);
                    next_position := failed_position + 1;
                    stop_position := {stop};
                ELSE
                    failed_position := new.{position};
                    stop_position := failed_position;
                END IF;
            END;
        END LOOP;
        PERFORM set_config('enable_seqscan', seqscan_setting, true), set_config('jit', jit_setting, true);
    END"""
# A block that writes nothing takes no transaction id and no lock.
_PARSE_VALUES = """
    DECLARE
        new record;
        parsed {type};
    BEGIN
        FOR new IN SELECT * FROM {source} LOOP
            BEGIN
                parsed := new.value;
            EXCEPTION WHEN data_exception OR integrity_constraint_violation OR program_limit_exceeded THEN
                INSERT INTO {refusals} VALUES (new.{position}, SQLSTATE, NULL, {column}, SQLERRM);
            END;
        END LOOP;
    END"""


def apply_row_by_row(table: Table, source: Table, row_count: int, statements: RowStatements) -> Iterator[RowRefusal]:
    # PL/pgSQL cannot see which server function raised an error, so it catches only codes that `is_row_fault` has seen.
    conditions = {"data_exception", "integrity_constraint_violation", "plpgsql_error"}
    start = 0
    while start < row_count:
        refusals = table.create_temporary(_REFUSAL_COLUMNS)
        stop = min(row_count, start + _ROWS_PER_STATEMENT)
        block = _APPLY_ROWS.format(
            source=source.name,
            refusals=refusals.name,
            position=POSITION.name,
            start=start,
            stop=stop,
            conditions=" OR ".join(conditions),
            body=_format_body(table, statements, refusals),
        )
        table.execute("SAVEPOINT offsets_rows")
        try:
            _execute_block(table, block)
            start = stop
        except exc.DBAPIError as error:
            _add_condition(conditions, error)
            table.execute("ROLLBACK TO offsets_rows")
        table.execute("RELEASE offsets_rows")
        yield from _read_refusals(refusals)


def find_unparsable(table: Table, column: Column, values: pa.Array) -> Iterator[RowRefusal]:
    source = table.load_temporary([Column("value", "text", pa.string())], pa.table({"value": values}))
    refusals = table.create_temporary(_REFUSAL_COLUMNS)
    block = _PARSE_VALUES.format(
        type=column.base_type,
        source=source.name,
        refusals=refusals.name,
        position=POSITION.name,
        column=sql.quote(column.name),
    )
    _execute_block(table, block)
    return _read_refusals(refusals)


def _add_condition(conditions: set[str], error: exc.DBAPIError) -> None:
    """Raises `error` unless catching its SQLSTATE would let the loop go on."""
    condition = f"SQLSTATE {sql.quote(getattr(error.orig, 'sqlstate', None))}"
    if condition in conditions or not is_row_fault(error.orig):
        raise error
    conditions.add(condition)


def _execute_block(table: Table, block: str) -> None:
    # A column may have the name of a variable; ours are all qualified.
    table.execute(f"DO {sql.quote('#variable_conflict use_variable' + block, table.driver)}")


def _read_refusals(refusals: Table) -> Iterator[RowRefusal]:
    for position, state, constraint, column, message in refusals.execute(f"TABLE {refusals.name} ORDER BY 1").all():
        yield RowRefusal(position, describe_violation(state, constraint, column, message), state, constraint or "")


def _format_body(table: Table, statements: RowStatements, refusals: Table) -> str:
    if not statements.same_key:
        return _format_append(table, statements.inserts, refusals)
    target = f"{table.name} AS stored"
    same_key = statements.same_key
    insert = _format_inserts(table, statements.inserts)
    if not statements.assignments:
        write = f"IF NOT EXISTS (SELECT FROM {target} WHERE {same_key}) THEN {insert} END IF;"
    else:
        # Without a unique key the whole table is locked.
        search = f"FROM {target} WHERE {same_key} {'FOR NO KEY UPDATE' if statements.is_key_unique else ''}"
        update = f"UPDATE {target} SET {statements.assignments} WHERE {same_key} AND {statements.update_condition}"
        write = f"PERFORM {search}; IF FOUND THEN {update}; ELSE {insert} END IF;"
        if statements.is_key_unique and statements.max_rows_per_key > _MAX_ROW_VERSIONS_SCANNED:
            cached = f"row_locations[new.{KEY_NUMBER.name}]"
            write = f"""
                SELECT stored.ctid INTO row_location FROM {target} WHERE stored.ctid = {cached} AND {same_key};
                IF NOT FOUND THEN SELECT stored.ctid INTO row_location {search}; END IF;
                IF FOUND THEN
                    {cached} := row_location;
                    {update} AND stored.ctid = row_location RETURNING stored.ctid INTO row_location;
                    {cached} := COALESCE(row_location, {cached});
                ELSE {insert} END IF;"""
    delete = f"DELETE FROM {target} WHERE {same_key} AND {statements.delete_condition}"
    return f"IF new.{IS_DELETE.name} THEN {delete}; ELSE {write} END IF;"


def _format_append(table: Table, inserts: Sequence[Sequence[Column]], refusals: Table) -> str:
    rules = table.get_rules()
    if not rules.can_skip_conflicts:
        return _format_inserts(table, inserts)
    # A conflict then costs no subtransaction.
    indexes = sql.quote(" or ".join(index.name for index in rules.unique_indexes))
    note_conflict = f"INSERT INTO {refusals.name} VALUES (new.{POSITION.name}, '{UNIQUE_VIOLATION}', {indexes})"
    return f"{_format_inserts(table, inserts, 'ON CONFLICT DO NOTHING')} IF NOT FOUND THEN {note_conflict}; END IF;"


def _format_inserts(table: Table, inserts: Collection[Sequence[Column]], suffix: str = "") -> str:
    branches = [
        f"WHEN {number} THEN {table.format_insert(columns)} {suffix};" for number, columns in enumerate(inserts)
    ]
    return f"CASE new.{quoted(INSERT_NUMBER.name)} {' '.join(branches)} END CASE;"
