"""The engine with no JVM: librdkafka to `pyarrow.Table`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import Mask
from offsets.decoding import JsonDecoder
from offsets.engines import AHEAD, Engine, Records, SetAside
from offsets.errors import BadRecordError, ConfigError, UnavailableError
from offsets.kafka.columns import HEADERS, match, outlines_in
from offsets.kafka.reader import RangeReader
from offsets.kafka.settings import KafkaSettings
from offsets.model import Coordinates, Partition, Ranges, listed
from offsets.sinks.frames import find_records

BATCH_BYTES = 48 << 20
_LAST_MILLISECOND = (2**63 - 1) // 1000


def _as_read(records: pa.Table) -> pa.Table:
    return records.drop_columns([name for name in records.column_names if name.startswith(AHEAD)])


class ArrowRecords(Records):
    """Some of `raw` may be outlines, if `reader` can read them again."""

    def __init__(self, ranges: Ranges, raw: pa.Table, reader: RangeReader | None = None) -> None:
        self._reader = reader
        self.ranges, self.count, self.oldest = ranges, len(raw), pc.min(raw["timestamp"]).as_py()
        self._all = raw
        self._hidden: Collection[Coordinates] = ()
        self._decoder: JsonDecoder | None = None

    def frame(self) -> Any:
        self._make_whole()
        raw = self._visible()
        stamps = raw["timestamp"]
        row = pc.index(pc.greater(stamps, _LAST_MILLISECOND), True).as_py()
        if row >= 0:
            coordinates = (raw[name][row].as_py() for name in ("topic", "partition", "offset"))
            raise BadRecordError(f"has the timestamp {stamps[row]}, which is not in milliseconds", *coordinates)
        stamps = stamps.cast(pa.timestamp("ms", "UTC")).cast(pa.timestamp("us", "UTC"))
        if self._reader and not self._reader.shows_headers:
            raw = raw.drop_columns([HEADERS.name])
        return _as_read(raw.set_column(raw.schema.get_field_index("timestamp"), "timestamp", stamps))

    def arrow_schema(self, schema: Any) -> pa.Schema:
        if not isinstance(schema, pa.Schema):
            raise ConfigError(
                "On the Arrow engine, json() takes a pyarrow.Schema, such as "
                "pyarrow.schema([('id', pyarrow.int64())]). DDL and StructType need Spark."
            )
        return schema

    def decoded(self, decoder: JsonDecoder, set_aside: SetAside | None) -> Any:
        is_second_schema = self._decoder and self._decoder.schema != decoder.schema
        if is_second_schema or (outlines_in(self._all) & ~decoder.decoded_ahead(self._all)).any():
            self._make_whole()
        self._decoder = decoder
        if self._reader:
            # The next batch will most likely be decoded in the same way.
            self._reader.intake.decode = decoder.ahead
        return decoder.decode(self._visible(), set_aside)

    def raw(self, wanted: Collection[Coordinates]) -> list[dict[str, Any]]:
        if (outlines_in(self._all) & (found := self._is_among(wanted))).any():
            self._make_whole()
        return list(_as_read(self._all).filter(found).to_pylist())

    def get_partitions(self) -> set[Partition]:
        # The ranges of a replay number dead letters.
        distinct = self._all.group_by(Partition._fields).aggregate([])
        return {Partition(**row) for row in distinct.to_pylist()}

    def get_metadata(self) -> pa.Table | None:
        self._make_whole()
        return self._visible().select([*Coordinates._fields, "key", "timestamp"])

    def hide(self, unwanted: Collection[Coordinates]) -> None:
        self._hidden = unwanted

    def close(self) -> None:
        if self._reader and self._decoder and self._reader.outlines_do is None:
            self._reader.outlines_do = True

    def _visible(self) -> pa.Table:
        return self._all.filter(~self._is_among(self._hidden)) if self._hidden else self._all

    def _make_whole(self) -> None:
        """For the rest of the run too, since this handler needs more than outlines."""
        if self._reader is None:
            return
        self._reader.outlines_do = False
        if outlines_in(self._all).any():
            _, whole = self._reader.read(self.ranges, may_shorten=False)
            if not match(self._all, whole):
                raise UnavailableError(f"The records of {listed(self.ranges)} changed while they were read.")
            self._all = whole

    def _is_among(self, places: Collection[Coordinates]) -> Mask:
        found = np.zeros(len(self._all), bool)
        found[[index for index, _ in find_records(self._all, places)]] = True
        return found


class ArrowEngine(Engine):
    def __init__(self, settings: KafkaSettings, headers: bool) -> None:
        # No further ahead than one usual batch, so that a stall of the database does not raise the job's memory.
        self._reader = RangeReader(settings, headers, BATCH_BYTES, most_ahead=BATCH_BYTES // 2, sidecar=True)

    def read(self, ranges: Ranges, may_shorten: bool) -> Records:
        return ArrowRecords(*self._reader.read(ranges, may_shorten), self._reader)

    def wrap(self, ranges: Ranges, raw: pa.Table) -> Records:
        return ArrowRecords(ranges, raw)

    def reset(self) -> None:
        self._reader.reset()

    def close(self) -> None:
        self._reader.close()
