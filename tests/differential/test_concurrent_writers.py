"""A job that writes during another writer's open transaction gives the result of a serial order."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import pytest
from hypothesis import strategies as st

from offsets.testing.processes import wait_until
from tests.differential.databases import Postgres
from tests.differential.definitions import VERSION, Table, encode_record
from tests.differential.strategies import draw_chance, draw_field_types, draw_records, draw_table
from tests.differential.table_set import TableSet

IS_BLOCKED = """EXISTS (
    SELECT FROM pg_stat_activity WHERE datname = current_database() AND cardinality(pg_blocking_pids(pid)) > 0)"""


@dataclass
class Example:
    field_types: dict
    table: Table
    initial_records: list
    # Written first, in a transaction that stays open until the job waits for it or ends.
    other_records: list
    job_records: list


@st.composite
def draw_example(draw, is_application):
    field_types = draw(draw_field_types("postgres"))
    tables = draw_table("postgres", field_types, ["upsert", "upsert", "loader"])
    table = draw(tables.filter(lambda table: table.write.key and not table.has_deferred_updates()))
    # An application cannot see the versions that jobs keep in the store: those of deleted rows, or with no column.
    if is_application and (table.write.delete_when or not table.get_column(VERSION)):
        columns = tuple(column for column in table.columns if column.name != VERSION)
        table = replace(table, columns=columns, write=replace(table.write, latest_by=None))
    # A race needs accepted records with common keys, both stored and new.
    if draw_chance(draw, 50):
        columns = tuple(replace(column, is_required=False) for column in table.columns)
        table = replace(table, columns=columns, constraints=())
    other_records, job_records = (draw(draw_records(field_types, min_count=3, max_count=5)) for _ in range(2))
    if draw_chance(draw, 75):
        for record, other_record in zip(job_records, draw(st.permutations(other_records)), strict=False):
            if isinstance(record, dict) and isinstance(other_record, dict):
                record |= {name: other_record.get(name, "null") for name in table.key}
    initial_records = draw(st.lists(st.sampled_from(other_records), min_size=int(draw_chance(draw, 75)), max_size=2))
    return Example(field_types, table, initial_records, other_records, job_records)


def list_serial_orders(example, is_application):
    """Each order as the indexes of the job's records that precede the other writer's transaction."""
    indexes = range(len(example.job_records))
    # With a unique index on the key, a job waits for the application only on the rows that both write. As under
    # READ COMMITTED, its other records do not see the open transaction.
    has_row_locks = is_application and example.table.key_index == "primary"
    sizes = range(len(indexes) + 1) if has_row_locks else (0, len(indexes))
    return [order for size in sizes for order in combinations(indexes, size)]


def compute_serial_result(create_tables, other_records, job_records, early_indexes):
    """The rows, and the indexes of the other writer's and the job's refused records."""
    late_indexes = [index for index in range(len(job_records)) if index not in early_indexes]
    with create_tables() as tables:
        job_refused = [index for index in early_indexes if tables.apply_oracle([job_records[index]])]
        other_refused = tables.apply_oracle(other_records)
        job_refused += [index for index in late_indexes if tables.apply_oracle([job_records[index]])]
        return tables.read_rows(), other_refused, sorted(job_refused)


def select_accepted_records(create_tables, records):
    """A job with a refused record rolls back and writes again, so it would not be one open transaction."""
    with create_tables() as tables:
        refused_indexes = tables.apply_oracle(records)
    return [record for index, record in enumerate(records) if index not in refused_indexes]


class PendingJob:
    """A job with one batch of `records` to write."""

    def __init__(self, source_topic, store, records):
        self.job = source_topic.create_job(store)
        self.coordinates = source_topic.produce_values([encode_record(record) for record in records])
        self.end_offsets = source_topic.get_end_offsets()

    def run_batch(self, handler):
        """Returns the indexes of the dead letters."""
        self.job.create_stream().run(handler, until=self.end_offsets)
        return sorted(self.coordinates.index(letter[:2]) for letter in self.job.list_live_dead_letters())


def write_as_application(database, source_topic, tables, records, before_commit):
    with closing(Postgres(database.url)) as application:
        application.execute("BEGIN")
        application.execute("SET CONSTRAINTS ALL IMMEDIATE")
        refused_indexes = tables.apply_oracle(records, application)
        before_commit()
        application.execute("COMMIT")
    return refused_indexes


def write_as_job(database, source_topic, tables, records, before_commit):
    write_tables = tables.build_handler("dead_letter")

    def write_and_wait(batch):
        write_tables(batch)
        before_commit()

    return PendingJob(source_topic, database.store, records).run_batch(write_and_wait)


def check_example(database, source_topic, write_other, example):
    create_tables = partial(TableSet, database, [example.table], example.field_types, example.initial_records)
    other_records = select_accepted_records(create_tables, example.other_records)
    with create_tables() as tables, ThreadPoolExecutor(1) as executor:
        job, futures = PendingJob(source_topic, database.store, example.job_records), []

        def start_job_and_wait():
            if not futures:
                futures.append(executor.submit(job.run_batch, tables.build_handler("dead_letter")))
                wait_until(lambda: futures[0].done() or database.fetch_value(IS_BLOCKED), "the job to block or end")

        other_refused = write_other(database, source_topic, tables, other_records, start_job_and_wait)
        start_job_and_wait()
        job_refused = futures[0].result()
        result = tables.read_rows(), other_refused, job_refused
    compute_result = partial(compute_serial_result, create_tables, other_records, example.job_records)
    orders = list_serial_orders(example, write_other is write_as_application)
    assert result in map(compute_result, orders), f"With the other writer first, expected {compute_result(())}."


@pytest.mark.parametrize("write_other", [write_as_application, write_as_job])
def test_concurrent_upserts_equal_a_serial_order(postgres_database, source_topic, run_examples, write_other):
    check = partial(check_example, postgres_database, source_topic, write_other)
    is_application = write_other is write_as_application
    default_count, full_count = (30, 300) if is_application else (10, 100)
    run_examples(draw_example(is_application), check, default_count=default_count, full_count=full_count)
