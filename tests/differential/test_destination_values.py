"""Files, Delta tables and Kafka topics hold the values of the records, whatever the batch boundaries."""

import json
from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from itertools import compress

import pyarrow as pa
import pytest
from hypothesis import strategies as st

import offsets
from tests.differential.column_types import quote_strings
from tests.differential.definitions import DELETED, encode_record
from tests.differential.readers import HIVE_NULL, read_delta, read_files
from tests.differential.strategies import MALFORMED_VALUES, draw_chance
from tests.support.world import unique

# JSON text by type. Repeats make a value more likely.
VALUES = {
    pa.string(): quote_strings("", "", "", "DE", "de", "a/b=c", " %41", "..", 'x,\\"\\n', "\\u00e1", "NULL", HIVE_NULL),
    pa.int64(): ("0", "1", "-1", "9223372036854775807", "-9223372036854775808"),
    pa.bool_(): ("true", "false"),
    pa.date32(): quote_strings("2026-05-01", "0001-01-01", "9999-12-31"),
    pa.decimal128(20, 8): ("0", "0.00005", "-19.99", "999999999999.99999999"),
    pa.float64(): ("0", "0.1", "5e-324", "1.7976931348623157e308"),
    pa.timestamp("us", "UTC"): quote_strings("2026-05-01T12:00:00.000001+02:00", "1969-12-31T23:59:59.999999Z"),
}
PARTITION_TYPES = [pa.string()] * 4 + [pa.int64(), pa.bool_(), pa.date32()]


@dataclass
class Example:
    # The types of the fields `key`, `group` and `content`.
    types: tuple[pa.DataType, ...]
    records: list
    max_offsets: int | None
    partition_by: tuple[str, ...]
    file_format: str

    @property
    def schema(self):
        return pa.schema(zip(("key", "group", "content"), self.types, strict=True))


@st.composite
def draw_record(draw, types):
    if draw_chance(draw, 5):
        return draw(st.sampled_from(MALFORMED_VALUES))
    record = {"key": draw(st.sampled_from(VALUES[types[0]][:5])), DELETED: json.dumps(draw_chance(draw, 20))}
    for name, data_type in zip(("group", "content"), types[1:], strict=True):
        record[name] = "null" if draw_chance(draw, 25) else draw(st.sampled_from(VALUES[data_type]))
    return record


@st.composite
def draw_example(draw):
    types = tuple(draw(st.sampled_from(choices)) for choices in (PARTITION_TYPES, PARTITION_TYPES, list(VALUES)))
    return Example(
        types,
        records=draw(st.lists(draw_record(types), min_size=draw(st.integers(1, 12)), max_size=12)),
        max_offsets=draw(st.sampled_from([None, None, 6, 3])),
        partition_by=draw(st.sampled_from([(), ("group",), ("group",), ("group", "key")])),
        file_format=draw(st.sampled_from(["parquet", "json", "csv"])),
    )


def parse_value(text, data_type):
    parsers = {
        pa.date32(): date.fromisoformat,
        pa.timestamp("us", "UTC"): datetime.fromisoformat,
        pa.decimal128(20, 8): Decimal,
        pa.float64(): float,
    }
    value = json.loads(text, parse_float=Decimal)
    return parsers[data_type](value) if value is not None and data_type in parsers else value


def parse_row(record, example):
    return tuple(parse_value(record[field.name], field.type) for field in example.schema)


def run_job(source_topic, store, example, write, is_refused=lambda record: False):
    """Call `write` with each batch and its decoded frame, and return the records that the output must hold.

    The others must be dead letters: the malformed ones, and those of `is_refused`, which are skipped as advised.
    """
    job, values = source_topic.create_job(store), [encode_record(record) for record in example.records]
    coordinates = source_topic.produce_values(values)
    schema = example.schema.append(pa.field(DELETED, pa.bool_()))
    for _ in range(len(values) + 1):
        try:
            job.run_to_end(lambda batch: write(batch, batch.json(schema, on_error="dead_letter")), example.max_offsets)
            break
        except offsets.BadRecordError as error:
            offsets.Jobs(store).skip(job.name, f"{error.topic}:{error.partition}:{error.offset}")
    is_accepted = [isinstance(record, dict) and not is_refused(record) for record in example.records]
    expected_letters = [(*coordinates[index], value) for index, value in enumerate(values) if not is_accepted[index]]
    assert job.list_live_dead_letters() == expected_letters
    return list(compress(example.records, is_accepted))


def has_ambiguous_partition(example, record):
    """Delta would read these partition values back as null."""
    return any(record[name] in quote_strings("", HIVE_NULL) for name in example.partition_by)


def check_files(run, directory, example):
    options = {"format": example.file_format, "partition_by": example.partition_by}
    records = run(example, lambda batch, frame: batch.write_files(frame, directory, **options))
    # Hive's layout has no empty value, so it shares the directory of null.
    records = [record | {name: "null" for name in example.partition_by if record[name] == '""'} for record in records]
    rows = read_files(directory, example.file_format, example.schema.append(pa.field(DELETED, pa.bool_())))
    assert Counter(row[:-1] for row in rows) == Counter(parse_row(record, example) for record in records)


def check_delta_append(run, directory, example):
    records = run(
        example,
        lambda batch, frame: batch.write_delta(frame, directory, partition_by=example.partition_by),
        partial(has_ambiguous_partition, example),
    )
    assert Counter(read_delta(directory, example.schema)) == Counter(parse_row(record, example) for record in records)


def check_delta_merge(run, directory, example):
    options = {"key": "key", "delete_when": DELETED, "partition_by": example.partition_by}
    records = run(
        example,
        lambda batch, frame: batch.write_delta(frame, directory, **options),
        lambda record: record[DELETED] == "false" and has_ambiguous_partition(example, record),
    )
    latest_records = {record["key"]: record for record in records}.values()
    expected_rows = [parse_row(record, example) for record in latest_records if record[DELETED] == "false"]
    assert Counter(read_delta(directory, example.schema)) == Counter(expected_rows)


@pytest.mark.parametrize("check", [check_files, check_delta_append, check_delta_merge])
def test_directories_hold_the_values_of_the_records(postgres_database, source_topic, run_examples, tmp_path, check):
    def check_in_new_directory(example):
        check(partial(run_job, source_topic, postgres_database.store), tmp_path / unique("output"), example)

    default_count, full_count = (20, 150) if check is check_files else (6, 50)
    run_examples(draw_example(), check_in_new_directory, default_count=default_count, full_count=full_count)


def test_a_topic_holds_the_values_of_the_records_in_order(postgres_database, source_topic, output_topic, run_examples):
    def produce_messages(batch, frame):
        messages = frame.select(["key", "group"]).cast(pa.schema({"key": pa.string(), "group": pa.string()}))
        batch.produce(messages.rename_columns(["key", "value"]), output_topic.name)

    def encode_field(text):
        return None if text == "null" else (json.loads(text) if text.startswith('"') else text).encode()

    def check_topic(example):
        start_offset = output_topic.get_end_offset()
        records = run_job(source_topic, postgres_database.store, example, produce_messages)
        expected = [(encode_field(record["key"]), encode_field(record["group"])) for record in records]
        assert output_topic.read_messages(start_offset) == expected

    run_examples(draw_example(), check_topic, default_count=4, full_count=25)
