"""A job's tables and dead letters equal those of plain SQL applied to one record at a time."""

from dataclasses import dataclass
from functools import partial

import pytest
from hypothesis import strategies as st

import offsets
from tests.differential.definitions import KEY, PARENT, Table, encode_record
from tests.differential.source_topic import PARTITION_COUNT
from tests.differential.strategies import METHODS, draw_chance, draw_field_types, draw_records, draw_table
from tests.differential.table_set import TableSet


@dataclass
class Run:
    records: list
    # The partition of each record.
    partitions: list[int]
    max_offsets: int | None
    # Written with plain SQL on another connection before the run starts.
    application_records: list


@dataclass
class Example:
    field_types: dict
    tables: list[Table]
    initial_records: list
    runs: list[Run]
    on_error: str


def remove_forward_references(records):
    """Rows of one append may reference each other in any order, which no row-by-row oracle accepts."""
    objects = [record for record in records if isinstance(record, dict)]
    for index, record in enumerate(objects):
        later_keys = {later.get(KEY) for later in objects[index + 1 :]}
        record[PARENT] = "null" if record.get(PARENT) in later_keys else record.get(PARENT, "null")


def depends_on_order_between_keys(table):
    """Kafka defines no order between partitions, and the product defines one only for the rows of a key."""
    return not table.write.key or table.has_constraint("unique", "self_reference")


@st.composite
def draw_run(draw, field_types, tables, on_error):
    records = draw(draw_records(field_types, max_count=10))
    methods = {table.write.method for table in tables}
    if PARENT in field_types and not all(table.write.key for table in tables):
        remove_forward_references(records)
    if methods == {"loader"} and draw_chance(draw, 20):
        index = draw(st.integers(0, len(records) - 1))
        if isinstance(records[index], dict):
            records[index] = {name.upper(): value for name, value in records[index].items()}
    # An application cannot see the versions that jobs keep in the store.
    has_application = not any(table.write.latest_by for table in tables) and draw_chance(draw, 15)
    application_records = draw(draw_records(field_types, max_count=3)) if has_application else []
    if any(table.has_deferred_updates() for table in tables):
        return Run(records, [0] * len(records), 1, application_records)
    if on_error == "dead_letter" and not any(map(depends_on_order_between_keys, tables)) and draw_chance(draw, 25):
        partitions = [draw(st.integers(0, PARTITION_COUNT - 1)) for _ in records]
        return Run(records, partitions, None, application_records)
    return Run(records, [0] * len(records), draw(st.sampled_from([None, None, 5, 3, 2, 1])), application_records)


@st.composite
def draw_example(draw, dialect, method):
    field_types = draw(draw_field_types(dialect))
    tables = [draw(draw_table(dialect, field_types, [method]))]
    if draw_chance(draw, 25):
        tables.append(draw(draw_table(dialect, field_types)))
    initial_records = draw(draw_records(field_types, max_count=3)) if draw_chance(draw, 50) else []
    on_error = "fail" if draw_chance(draw, 15) else "dead_letter"
    runs = [draw(draw_run(field_types, tables, on_error)) for _ in range(2 if draw_chance(draw, 25) else 1)]
    return Example(field_types, tables, initial_records, runs, on_error)


def check_failed_run(job, run, coordinates, error, actual, expected, has_deferred_key):
    """The job has committed a prefix of `run` with no refused record, and `error` names a record of the rest."""
    committed_count = job.get_positions()[0] - coordinates[0][1]
    assert expected.apply_oracle(run.records[:committed_count]) == []
    assert actual.read_rows() == expected.read_rows()
    assert job.list_live_dead_letters() == []
    refused_indexes = expected.apply_oracle(run.records[committed_count:][: run.max_offsets])
    assert refused_indexes, f"The failed batch has no refused record: {error}"
    # With two tables the first may refuse a record because of an earlier one that only the second refuses.
    # So may one table, because of an earlier record that only a deferred constraint refuses.
    if len(expected.tables) == 1 and not has_deferred_key:
        assert coordinates.index((error.partition, error.offset)) - committed_count in refused_indexes


def check_example(database, source_topic, example):
    create_tables = partial(TableSet, database, example.tables, example.field_types, example.initial_records)
    with create_tables() as actual, create_tables() as expected:
        job, handler = source_topic.create_job(database.store), actual.build_handler(example.on_error)
        expected_letters = []
        for run in example.runs:
            for table_set in (actual, expected):
                table_set.apply_oracle(run.application_records)
            values = [encode_record(record) for record in run.records]
            coordinates = source_topic.produce_values(values, run.partitions)
            try:
                job.run_to_end(handler, run.max_offsets)
            except offsets.BadRecordError as error:
                if example.on_error != "fail":
                    raise
                has_deferred_key = example.tables[0].has_constraint("deferred_foreign_key")
                check_failed_run(job, run, coordinates, error, actual, expected, has_deferred_key)
                return
            expected_letters += [(*coordinates[index], values[index]) for index in expected.apply_oracle(run.records)]
            assert sorted(job.list_live_dead_letters()) == sorted(expected_letters)
            assert actual.read_rows() == expected.read_rows()


@pytest.mark.parametrize("method", METHODS)
def test_postgres_tables_equal_row_by_row_sql(postgres_database, source_topic, run_examples, method):
    default_count, full_count = {"upsert": (60, 1200), "loader": (30, 600), "append": (15, 400)}[method]
    check = partial(check_example, postgres_database, source_topic)
    run_examples(draw_example("postgres", method), check, default_count=default_count, full_count=full_count)


@pytest.mark.parametrize("method", METHODS)
def test_sqlite_tables_equal_row_by_row_sql(sqlite_database, source_topic, run_examples, method):
    default_count, full_count = {"upsert": (30, 1000), "loader": (15, 600), "append": (10, 350)}[method]
    check = partial(check_example, sqlite_database, source_topic)
    run_examples(draw_example("sqlite", method), check, default_count=default_count, full_count=full_count)
