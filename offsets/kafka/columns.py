"""librdkafka's messages as Arrow columns.

Values and timestamps are a quarter of the cost of reading, and a handler that only calls `json` never sees them.
So a decoded record may be kept as an outline: its key and coordinates, an empty value, and nulls.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Message

from offsets.arrays import Mask, int64_array, is_present
from offsets.engines import Values

HEADERS = pa.field("headers", pa.list_(pa.struct([("key", pa.string()), ("value", pa.binary())])))
# Spark's Kafka columns, but with the timestamp as Kafka has it: any 64-bit count of milliseconds.
RAW_RECORD = pa.schema(
    [
        ("key", pa.binary()),
        ("value", pa.binary()),
        ("topic", pa.string()),
        ("partition", pa.int32()),
        ("offset", pa.int64()),
        ("timestamp", pa.int64()),
        ("timestampType", pa.int32()),
    ]
)
_IN_OUTLINE = ["key", "topic", "partition", "offset"]


def as_columns(messages: list[Message], values: Values | None, schema: pa.Schema, one_topic: bool) -> pa.RecordBatch:
    """Without `values`, as outlines."""
    count, keys = len(messages), [each.key() for each in messages]
    partitions = [each.partition() for each in messages]
    columns = {
        "key": None if keys.count(None) == count else pa.array(keys, pa.binary()),
        "topic": _repeated(messages[0].topic(), "topic", count) if one_topic else [each.topic() for each in messages],
        "partition": _repeated(partitions[0], "partition", count)
        if partitions.count(partitions[0]) == count
        else int64_array(partitions, count).to_numpy().astype(np.int32),
        "offset": int64_array([each.offset() for each in messages], count),
    }
    if values is None:
        columns["value"] = _repeated(b"", "value", count)
        # One timestamp among them tells their age.
        first = int64_array(messages[0].timestamp()[1:], 1)
        columns["timestamp"] = pa.concat_arrays([first, _repeated(None, "timestamp", count - 1)])
    else:
        stamps = int64_array([part for each in messages for part in each.timestamp()], 2 * count).to_numpy()
        # librdkafka counts timestamp types from 0, Java from -1.
        columns |= {"value": values, "timestamp": stamps[1::2], "timestampType": (stamps[::2] - 1).astype(np.int32)}
        headers = [each.headers() or None for each in messages]
        columns[HEADERS.name] = headers if any(headers) else None
    filled = [_repeated(None, name, count) if columns.get(name) is None else columns[name] for name in schema.names]
    return pa.record_batch(filled, schema=schema)


@lru_cache(maxsize=32)
def _repeated(value: object, column: str, count: int) -> pa.Array:
    """Most pulls are full and from one partition, so they can share these."""
    return pa.repeat(pa.scalar(value, RAW_RECORD.append(HEADERS).field(column).type), count)


def outlines_in(records: pa.Table) -> Mask:
    return ~is_present(records, "timestampType")


def match(outlines: pa.Table, whole: pa.Table) -> bool:
    """Whether a second read found the same records."""
    return bool(
        outlines.select(_IN_OUTLINE).equals(whole.select(_IN_OUTLINE))
        and pc.all(pc.equal(outlines["timestamp"], whole["timestamp"]), min_count=0).as_py()
    )
