"""Mirrors a table from its Debezium change stream. Usage: OFFSETS_STORE=URL python debezium.py BROKERS TOPIC

The connector must use the JSON converter with schemas.enable=false.
"""

import sys

import offsets

TABLE = "CREATE TABLE customers (id bigint PRIMARY KEY, email text)"
ROW = "struct<id: long, email: string>"


def mirror(batch: offsets.Batch) -> None:
    # The tombstone that follows a delete is for compaction; the delete itself has op 'd'.
    changes = batch.json(f"op string, before {ROW}, after {ROW}", tombstones="skip")
    columns = "coalesce(after.id, before.id) AS id", "after.email", "op = 'd' AS deleted"
    rows = changes.selectExpr(*columns, "_topic", "_partition", "_offset")
    batch.upsert(rows, "customers", key="id", delete_when="deleted")


if __name__ == "__main__":
    brokers, topic = sys.argv[1:]
    offsets.DirectStream("customers", kafka=brokers, topics=[topic]).run(mirror)
