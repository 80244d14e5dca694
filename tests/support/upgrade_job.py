"""A job that runs on the released code and on the current code. As a script, its one argument is JSON."""

import json
import sys
from dataclasses import dataclass
from unittest.mock import patch

import pyarrow as pa

import offsets
from offsets.testing import faults

# Partition values that need a default or an escape in a path.
REGIONS = ("DE", None, "a b/ü")


def decode_integer_ids(batch):
    """A record whose id is a JSON string becomes a dead letter."""
    return batch.json(pa.schema([("id", pa.int64())]), on_error="dead_letter")["id"].to_pylist()


@dataclass
class Handlers:
    """Each writes to every sink. No sink has a unique key, and a repeated upsert shows in its sum."""

    topic: str
    directory: str
    has_tables: bool

    def write_valid_records(self, batch):
        self._write_ids(batch, decode_integer_ids(batch))

    def write_all_records(self, batch):
        self._write_ids(batch, [int(json.loads(value)["id"]) for value in batch.records["value"].to_pylist()])

    def _write_ids(self, batch, ids):
        regions = pa.array([REGIONS[record_id % len(REGIONS)] for record_id in ids], pa.string())
        rows = pa.table({"id": pa.array(ids, pa.int64()), "n": pa.array([1] * len(ids), pa.int64())})
        if self.has_tables:
            batch.append(rows, "appended")
            batch.upsert(rows, "upserted", key="id", merge={"n": "sum"})
        batch.write_files(rows, f"{self.directory}/plain")
        batch.write_files(rows.append_column("region", regions), f"{self.directory}/partitioned", partition_by="region")
        batch.write_delta(rows, f"{self.directory}/delta")
        batch.produce(pa.table({"value": rows["id"].cast(pa.string())}), self.topic)


def run_actions(stream, handlers, actions):
    """Each action is a list of its name and its arguments."""

    def run_to_end(handler):
        offsets.DirectStream(**stream).run(handler, until="caught_up")

    def rewind_job():
        offsets.Jobs(stream["store"]).reset(stream["job"], to_earliest=True, all_topics=True, execute=True)

    def crash_in_batch(step, occurrence):
        with faults.at_step(step, faults.crash, occurrence):
            run_to_end(handlers.write_valid_records)

    def crash_in_replay(step, occurrence):
        with faults.at_step(step, faults.crash, occurrence), patch("offsets.replay._LETTERS_PER_BATCH", 1):
            offsets.DirectStream(**stream).replay_dead_letters(handlers.write_all_records)

    functions = {
        "migrate": lambda: offsets.migrate(stream["store"]),
        "decode_only": lambda: run_to_end(decode_integer_ids),
        "write_valid_records": lambda: run_to_end(handlers.write_valid_records),
        "write_all_records": lambda: run_to_end(handlers.write_all_records),
        "rewind": rewind_job,
        "crash_in_batch": crash_in_batch,
        "crash_in_replay": crash_in_replay,
    }
    for name, *arguments in actions:
        functions[name](*arguments)


if __name__ == "__main__":
    print("Imported", offsets.__file__, flush=True)
    request = json.loads(sys.argv[1])
    run_actions(request["stream"], Handlers(**request["handlers"]), request["actions"])
