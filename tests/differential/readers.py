"""Reads files, Delta tables and Kafka topics with none of the product's code."""

import json
from urllib.parse import unquote

import duckdb
import pyarrow as pa
import pyarrow.parquet
from confluent_kafka import Consumer, IsolationLevel, KafkaError, TopicPartition
from confluent_kafka.admin import OffsetSpec

from offsets.testing.processes import wait_until
from tests.support.world import unique

MAX_MESSAGE_BYTES = 2000
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def build_rows(table, partition_values, schema):
    """The rows of one file as tuples in the order of `schema`. `partition_values` are text or None."""
    columns = [
        pa.array([partition_values[name]] * len(table), pa.string()) if name in partition_values else table[name]
        for name in schema.names
    ]
    return list(
        zip(*(column.cast(field.type).to_pylist() for column, field in zip(columns, schema, strict=True)), strict=True)
    )


def read_file(path, file_format, names):
    """Text formats are read as strings, so that no type is guessed."""
    if file_format == "json":
        # DuckDB would parse a decimal as a double.
        lines = path.read_bytes().splitlines()
        return pa.Table.from_pylist([json.loads(line, parse_float=str, parse_int=str) for line in lines])
    options = "hive_partitioning=false"
    if file_format == "csv":
        columns = dict.fromkeys(names, "VARCHAR")
        options += f", columns={columns}, header=true, auto_detect=false, allow_quoted_nulls=false"
    return pa.table(duckdb.sql(f"FROM read_{file_format}(?, {options})", params=[str(path)]))


def read_files(directory, file_format, schema):
    """Every row that a recursive glob finds, with the partition values that Hive reads from the path."""
    rows = []
    for path in directory.rglob(f"*.{file_format}"):
        segments = (segment.split("=") for segment in path.relative_to(directory).parent.parts)
        partition_values = {name: None if value == HIVE_NULL else unquote(value) for name, value in segments}
        names = [name for name in schema.names if name not in partition_values]
        rows += build_rows(read_file(path, file_format, names), partition_values, schema)
    return rows


def read_delta(directory, schema):
    """The rows of the files that the transaction log has added and not removed."""
    files = {}
    for commit in sorted(directory.glob("_delta_log/*.json")):
        for action in map(json.loads, commit.read_text().splitlines()):
            if "add" in action:
                files[action["add"]["path"]] = action["add"]["partitionValues"]
            elif "remove" in action:
                del files[action["remove"]["path"]]
    rows = []
    for path, partition_values in files.items():
        rows += build_rows(pyarrow.parquet.ParquetFile(directory / unquote(path)).read(), partition_values, schema)
    return rows


class OutputTopic:
    """One partition, which the examples of a test share, and a read_committed consumer."""

    def __init__(self, kafka):
        self.kafka, self.name = kafka, unique("output")
        kafka.create_topic(self.name, 1, {"max.message.bytes": str(MAX_MESSAGE_BYTES)})
        self.consumer = Consumer(
            {
                "bootstrap.servers": kafka.servers,
                "group.id": unique("reader"),
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "enable.partition.eof": True,
                "fetch.wait.max.ms": 5,
            }
        )

    def get_end_offset(self, isolation_level=IsolationLevel.READ_UNCOMMITTED):
        request = {TopicPartition(self.name, 0): OffsetSpec.latest()}
        (future,) = self.kafka.admin.list_offsets(request, isolation_level=isolation_level).values()
        return future.result().offset

    def read_messages(self, start_offset):
        """The (key, value) of each committed message from `start_offset` on."""
        wait_until(
            lambda: self.get_end_offset(IsolationLevel.READ_COMMITTED) == self.get_end_offset(),
            "the open transactions to end",
        )
        self.consumer.assign([TopicPartition(self.name, 0, start_offset)])
        messages = []
        while not (message := self.consumer.poll(60)).error():
            messages.append((message.key(), message.value()))
        assert message.error().code() == KafkaError._PARTITION_EOF
        self.consumer.unassign()
        return messages

    def close(self):
        self.consumer.close()
