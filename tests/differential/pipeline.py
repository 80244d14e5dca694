"""The handler of the operator test, and how many times each of its outputs holds each record."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from tests.differential.readers import MAX_MESSAGE_BYTES, read_delta, read_files
from tests.support.world import unique

TABLE_OUTPUTS = ("append", "upsert")
# These keep their rows when the store is restored.
EXTERNAL_OUTPUTS = ("files", "partitioned_files", "delta", "keyed_delta", "kafka")
RECORD_SCHEMA = pa.schema({"id": pa.int64(), "kind": pa.string(), "parity": pa.int64(), "copies": pa.int64()})


def encode_record(record_id, kind):
    """Until the fix, a "rejected" record is a dead letter and an "oversized" one is too large for Kafka."""
    text = json.dumps({"id": record_id, "kind": kind, "parity": record_id % 2, "copies": 1})
    return (text[:-1] if kind == "malformed" else text).encode()


class Pipeline:
    def __init__(self, outputs, store, directory, output_topic):
        self.outputs, self.store, self.directory, self.output_topic = outputs, store, directory, output_topic
        self.start_offset = output_topic.get_end_offset()
        self.is_fixed = False
        self.tables = {output: unique(output) for output in outputs if output in TABLE_OUTPUTS}
        for table in self.tables.values():
            # Only the last table refuses a record, after every other output has accepted it.
            check = "CHECK (kind <> 'rejected')" if table == list(self.tables.values())[-1] else ""
            store.execute(f"CREATE TABLE {table} (id bigint, kind text {check}, parity bigint, copies bigint)")

    def handle_batch(self, batch):
        frame = batch.json(RECORD_SCHEMA, on_error="dead_letter")
        if self.is_fixed:
            frame = frame.set_column(1, "kind", pa.repeat("valid", len(frame)))
        elif not self.tables:
            batch.dead_letter(frame.filter(pc.field("kind") == "rejected"), "is rejected")
            frame = frame.filter(pc.field("kind") != "rejected")
        for output in self.outputs:
            self.write_output(batch, frame, output)

    def write_output(self, batch, frame, output):
        path = self.directory / output
        match output:
            case "append":
                batch.append(frame, self.tables[output], on_error="dead_letter")
            case "upsert":
                batch.upsert(frame, self.tables[output], key="id", merge={"copies": "sum"}, on_error="dead_letter")
            case "files" | "partitioned_files":
                batch.write_files(frame, path, partition_by=() if output == "files" else "parity")
            case "delta" | "keyed_delta":
                batch.write_delta(frame, path, key=None if output == "delta" else "id")
            case "kafka":
                values = pc.if_else(pc.equal(frame["kind"], "oversized"), "x" * 2 * MAX_MESSAGE_BYTES, "")
                messages = frame.append_column("key", frame["id"].cast(pa.string())).append_column("value", values)
                batch.produce(messages, self.output_topic.name)

    def count_records(self, output):
        if output in TABLE_OUTPUTS:
            rows = self.store.execute(f"SELECT id, copies FROM {self.tables[output]}")
            return Counter(record_id for record_id, copies in rows for _ in range(copies))
        if output == "kafka":
            return Counter(int(key) for key, _ in self.output_topic.read_messages(self.start_offset))
        path = self.directory / output
        rows = read_delta(path, RECORD_SCHEMA) if "delta" in output else read_files(path, "parquet", RECORD_SCHEMA)
        return Counter(row[0] for row in rows)
