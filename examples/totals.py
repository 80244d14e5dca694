"""Running totals, with no JVM. Usage: OFFSETS_STORE=URL python totals.py BROKERS TOPIC"""

import sys

import pyarrow as pa

import offsets

TABLE = "CREATE TABLE totals (customer text PRIMARY KEY, cents bigint, largest bigint)"
ORDER = pa.schema([("customer", pa.string()), ("cents", pa.int64())])


def add_up(batch: offsets.Batch) -> None:
    orders = batch.json(ORDER)
    rows = orders.append_column("largest", orders["cents"])
    batch.upsert(rows, "totals", key="customer", merge={"cents": "sum", "largest": "max"})


if __name__ == "__main__":
    brokers, topic = sys.argv[1:]
    offsets.DirectStream("totals", kafka=brokers, topics=[topic], engine="arrow").run(add_up)
