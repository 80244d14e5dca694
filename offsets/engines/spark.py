"""The Spark engine.

On a cluster the executors read, through Spark's Kafka connector. In local mode the driver reads with
librdkafka and hands Spark the columns, which costs a fraction of the CPU on the same machine.
"""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from pyspark.sql import DataFrame, SparkSession

from offsets.decoding import JsonDecoder
from offsets.engines import Engine, Records, SetAside
from offsets.engines.arrow import ArrowRecords
from offsets.engines.connector import Connector
from offsets.engines.schemas import to_arrow_schema, to_spark_schema
from offsets.engines.session import is_local
from offsets.kafka.reader import RangeReader
from offsets.kafka.settings import KafkaSettings
from offsets.model import Ranges, size_of

BATCH_BYTES = 64 << 20
# Fixed ranges above this may not fit the driver; Spark can spill them.
_MOST_OFFSETS_ON_DRIVER = 2_000_000
_BYTES_PER_TASK = 64 << 10
# Up to here, rows inside the query plan cost less than a scan of files.
_MOST_BYTES_IN_PLAN = 256 << 10
_TAKES_ARROW = hasattr(DataFrame, "toArrow")


class DriverRecords(ArrowRecords):
    """Spark gets many records as temporary Parquet files, for `tasks` local tasks; with no such tasks, as rows."""

    def __init__(
        self, ranges: Ranges, raw: pa.Table, spark: SparkSession, tasks: int, reader: RangeReader | None = None
    ) -> None:
        super().__init__(ranges, raw, reader)
        self.spark: SparkSession = spark
        self._tasks = tasks
        self._folders: list[str] = []

    def frame(self) -> DataFrame:
        return self._hand_over(super().frame(), "partition")

    def arrow_schema(self, schema: Any) -> pa.Schema:
        return to_arrow_schema(schema)

    def decoded(self, decoder: JsonDecoder, set_aside: SetAside | None) -> DataFrame:
        return self._hand_over(super().decoded(decoder, set_aside), "_partition")

    def close(self) -> None:
        super().close()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _hand_over(self, table: pa.Table, partition_column: str) -> DataFrame:
        schema = to_spark_schema(table.schema)
        table = table.cast(to_arrow_schema(schema))
        if _TAKES_ARROW and (table.nbytes <= _MOST_BYTES_IN_PLAN or not self._tasks):
            # Spark would take an empty chunk for the end of the rows.
            return self.spark.createDataFrame(table.combine_chunks(), schema).coalesce(1)
        if not self._tasks:
            return self.spark.createDataFrame(table.to_pylist(maps_as_pydicts="lossy"), schema)
        # Spark removes its own temporary folder even if this process is killed.
        self._folders.append(folder := tempfile.mkdtemp(dir=self.spark.sparkContext._temp_dir))
        for number, share in enumerate(self._shares(table, partition_column)):
            # One row group is one task, which keeps each Kafka partition together and in order.
            pyarrow.parquet.write_table(
                share,
                Path(folder, f"{number}.parquet"),
                row_group_size=max(1, len(share)),
                compression="none",
                use_dictionary=["topic", "_topic"],
                write_statistics=False,
                store_schema=False,
            )
        reader = self.spark.read.schema(schema).option("datetimeRebaseMode", "CORRECTED")
        return reader.parquet(f"file:{folder}")

    def _shares(self, table: pa.Table, partition_column: str) -> list[pa.Table]:
        """About equal slices, cut only between partitions."""
        tasks = min(self._tasks, 1 + table.nbytes // _BYTES_PER_TASK)
        cuts = np.flatnonzero(np.diff(table[partition_column].to_numpy())) + 1
        if not len(cuts):
            return [table]
        chosen = {int(cuts[np.abs(cuts - len(table) * task / tasks).argmin()]) for task in range(1, tasks)}
        starts = [0, *sorted(chosen)]
        return [table[start:stop] for start, stop in zip(starts, [*starts[1:], len(table)], strict=True)]


class SparkEngine(Engine):
    def __init__(self, spark: SparkSession, settings: KafkaSettings, headers: bool) -> None:
        self.spark = spark
        self._tasks = spark.sparkContext.defaultParallelism if is_local(spark) else 0
        self._driver_may_read = bool(self._tasks) and not settings.reader_options
        # Each batch has a high fixed cost here, so larger ones pay. Spark's tasks leave no core for a sidecar.
        self._reader = RangeReader(settings, headers, BATCH_BYTES, most_ahead=BATCH_BYTES, sidecar=False)
        self._connector = Connector(spark, settings, headers, BATCH_BYTES)

    def read(self, ranges: Ranges, may_shorten: bool) -> Records:
        on_driver = self._driver_may_read and (may_shorten or size_of(ranges) <= _MOST_OFFSETS_ON_DRIVER)
        if on_driver or not ranges:
            return DriverRecords(*self._reader.read(ranges, may_shorten), self.spark, self._tasks, self._reader)
        return self._connector.read(ranges, may_shorten)

    def wrap(self, ranges: Ranges, raw: pa.Table) -> Records:
        return DriverRecords(ranges, raw, self.spark, self._tasks)

    def reset(self) -> None:
        self._reader.reset()
        self._connector.reset()

    def close(self) -> None:
        self._reader.close()
