"""The job that tests launch as a process. Its one argument is JSON."""

import json
import sys
import time
from contextlib import ExitStack

import pyarrow as pa

import offsets
from offsets.testing import faults

SCHEMA = pa.schema([("id", pa.int64())])
SMALL_SPARK = {"spark.master": "local[2]", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "2"}


def load(batch):
    batch.append(batch.json(SCHEMA), "sink")


def main(stream, until=None, fault=None, hold=None, wrong_committer=False):
    if stream["engine"] == "spark":
        offsets.spark_session("job", config=SMALL_SPARK)
    running = offsets.DirectStream(**stream)

    def handler(batch):
        print("batch", batch.id, flush=True)
        if wrong_committer:
            with batch.connection.engine.begin() as own:
                for value in batch.json(SCHEMA)["id"].to_pylist():
                    own.exec_driver_sql(f"INSERT INTO sink (id) VALUES ({value})")
        elif hold:
            print("holding", flush=True)
            HOLDS[hold](running, batch)
        else:
            load(batch)

    with ExitStack() as stack:
        if fault:
            action, step, occurrence = fault
            stack.enter_context(faults.at_step(step, getattr(faults, action), occurrence))
        print(running.run(handler, until=until), flush=True)
    if "pyspark" in sys.modules:
        print("pyspark is loaded")


def until_stopped(stream, batch):
    batch.connection.exec_driver_sql("SELECT 1")
    faults.hold_until_stopped(stream)
    frame = batch.json(SCHEMA)
    if hasattr(frame, "repartition"):
        # A shuffle and a Python task must both still work after the signal.
        frame = frame.repartition(2, "id").mapInArrow(lambda batches: batches, frame.schema)
    batch.append(frame, "sink")


def in_the_jvm(seconds):
    def hold(stream, batch):
        batch.records.sparkSession._jvm.Thread.sleep(seconds * 1000)
        load(batch)

    return hold


HOLDS = {
    "until_stopped": until_stopped,
    "jvm_briefly": in_the_jvm(2),
    "jvm": in_the_jvm(600),
    "sleep": lambda stream, batch: time.sleep(600),
    # Never lets go of the interpreter's lock, and never checks for signals.
    "c": lambda stream, batch: sum(range(10**15)),
}

if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
