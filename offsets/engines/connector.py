"""Bounded reads by the executors, through Spark's Kafka connector."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, cast

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import StorageLevel
from pyspark.sql import Column, DataFrame, SparkSession, functions

from offsets.decoding import JsonDecoder
from offsets.engines import Records, SetAside
from offsets.engines.schemas import to_arrow_schema, to_spark_schema
from offsets.engines.session import is_local
from offsets.errors import BadRecordError, BatchError, UnavailableError
from offsets.kafka.settings import KafkaSettings
from offsets.model import Coordinates, Ranges, ends_of, listed, nest, new_token, size_of, starts_of
from offsets.planning import capped
from offsets.sifting import Reason
from offsets.sinks.frames import to_arrow

_TUNING = {
    # Spark asks the broker for the log's bounds after every poll.
    "kafka.max.poll.records": "50000",
    "kafka.fetch.max.wait.ms": "5",
    "kafkaConsumer.pollTimeoutMs": "30000",
}
_GUARANTEE = {
    "failOnDataLoss": "true",
    "kafka.isolation.level": "read_committed",
    "kafka.allow.auto.create.topics": "false",
    # A dead letter keeps them.
    "includeHeaders": "true",
}
_DECODED_FROM = ("key", "value", "topic", "partition", "offset")
# Below this a staging table costs more than the detour through the driver.
FEWEST_RECORDS_TO_STAGE = 10_000
_PROBE_OFFSETS = 1000
_BYTES_PER_ROW = 50
_BAD_RECORD = re.compile(r"offsets-bad-record:([0-9a-f]+)")
# The next attempt looks at the log again, and names the loss if there is one.
_BROKER_TROUBLE = re.compile(
    r"kafka\.common\.errors\.(Timeout|Disconnect|NotLeader)|Cannot fetch|OffsetOutOfRange|failOnDataLoss"
)


def _decode_on_executor(
    decoder: JsonDecoder, schema: pa.Schema, lenient: bool, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        try:
            yield from decoder.decode(pa.table(batch), (lambda *_: None) if lenient else None).cast(schema).to_batches()
        except BadRecordError as error:
            # Only the text of an exception reaches the driver.
            raise RuntimeError(f"{error} offsets-bad-record:{json.dumps(error.args).encode().hex()}") from None


def _faults_on_executor(decoder: JsonDecoder, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    faults: list[str] = []
    for batch in batches:
        decoder.decode(pa.table(batch), lambda *fault: faults.append(json.dumps(fault)))
    yield pa.record_batch({"fault": pa.array(faults, pa.string())})


def _is_among(places: Collection[Coordinates]) -> Column:
    # As one expression: a list of literals would cost a py4j call for each.
    listing = ", ".join(f"X'{str(place).encode().hex()}'" for place in places)
    return functions.expr(f"CAST(concat_ws(':', topic, partition, offset) AS binary) IN ({listing})")


class FrameRecords(Records):
    """Records in a DataFrame with Spark's Kafka columns."""

    def __init__(self, ranges: Ranges, frame: DataFrame, shows_headers: bool = True) -> None:
        self.ranges, self._shows_headers = ranges, shows_headers
        spark = self.spark = frame.sparkSession
        # Read once, so that all outputs see the same rows. Spark's own cache would hold 10,000 rows
        # in memory at a time, however large they are.
        level = spark.sparkContext._getJavaStorageLevel(StorageLevel.MEMORY_AND_DISK_DESER)
        self._rows = frame._jdf.javaRDD().persist(level)
        self._frame = DataFrame(spark._jsparkSession.createDataFrame(self._rows, frame._jdf.schema()), spark)
        self._all, self.has_kafka_columns = self._frame, set(_DECODED_FROM) <= set(frame.columns)

    @property
    def is_spread_out(self) -> bool:  # type: ignore[override]
        return self.count >= FEWEST_RECORDS_TO_STAGE and not is_local(self.spark)

    def frame(self) -> DataFrame:
        return self._frame if self._shows_headers else self._frame.drop("headers")

    def arrow_schema(self, schema: Any) -> pa.Schema:
        return to_arrow_schema(schema)

    def decoded(self, decoder: JsonDecoder, set_aside: SetAside | None) -> DataFrame:
        schema = to_spark_schema(decoder.output_schema)
        raw: Any = self._frame.select(*_DECODED_FROM)
        if set_aside:
            for row in raw.mapInArrow(partial(_faults_on_executor, decoder), "fault string").collect():
                coordinates, reason = json.loads(row.fault)
                set_aside(Coordinates(*coordinates), Reason(*reason))
        # Spark cannot move a filter below this step, so no bad record escapes the check.
        decode = partial(_decode_on_executor, decoder, to_arrow_schema(schema), bool(set_aside))
        return cast(DataFrame, raw.mapInArrow(decode, schema))

    def raw(self, wanted: Collection[Coordinates]) -> list[dict[str, Any]]:
        if not self.has_kafka_columns:
            return []
        found = self._all.where(_is_among(wanted))
        as_bytes = {name: found[name].cast("binary") for name in ("key", "value")}
        stamp = {"timestamp": functions.expr("unix_millis(timestamp)")} if "timestamp" in found.columns else {}
        return list(to_arrow(found.withColumns(as_bytes | stamp)).to_pylist())

    def get_metadata(self) -> pa.Table | None:
        if not self.has_kafka_columns:
            return None
        timestamp = "unix_millis(timestamp)" if "timestamp" in self._frame.columns else "CAST(NULL AS long)"
        columns = *Coordinates._fields, "CAST(key AS binary) AS key", f"{timestamp} AS timestamp"
        return to_arrow(self._frame.selectExpr(*columns))

    def hide(self, unwanted: Collection[Coordinates]) -> None:
        if set(Coordinates._fields) <= set(self._all.columns):
            self._frame = self._all.where(~_is_among(unwanted))

    def explain(self, error: BaseException) -> BaseException:
        with suppress(Py4JError, OSError):
            if found := _BAD_RECORD.search(str(error)):
                return BadRecordError(*json.loads(bytes.fromhex(found[1])))
        return error

    def close(self) -> None:
        with suppress(Py4JError, OSError):
            self._rows.unpersist(False)


class Connector:
    def __init__(self, spark: SparkSession, settings: KafkaSettings, headers: bool, budget: int) -> None:
        self._spark, self._settings, self._budget = spark, settings, budget
        self._options = {**_TUNING, **settings.for_spark(), **_GUARANTEE}
        self._shows_headers = headers
        self._offsets_in_budget: int | None = None
        self.reset()
        # It warns against a fixed group id on every read, which is harmless for consumers that never commit.
        log4j = spark._jvm.org.apache.logging.log4j  # type: ignore[union-attr]
        log4j.core.config.Configurator.setLevel("org.apache.spark.sql.kafka010.KafkaSourceProvider", "ERROR")

    def reset(self) -> None:
        # Executors keep consumers, with what they have fetched, for as long as the group id stays.
        prefix = self._options.get("groupIdPrefix", "spark-kafka-relation")
        self._options["kafka.group.id"] = f"{prefix}-{new_token()}"

    def read(self, ranges: Ranges, may_shorten: bool) -> Records:
        if not may_shorten:
            return self._load(ranges)[0]
        while True:
            probing = self._offsets_in_budget is None
            chosen = capped(ranges, self._offsets_in_budget or _PROBE_OFFSETS)
            records, size = self._load(chosen)
            fitting = self._budget * size_of(chosen) // max(size, _BYTES_PER_ROW * size_of(chosen))
            self._offsets_in_budget = max(1, fitting)
            too_large = size > 2 * self._budget and size_of(chosen) > 1
            if not too_large and not (probing and chosen != ranges):
                return records
            records.close()

    def _load(self, ranges: Ranges) -> tuple[Records, int]:
        """Read the ranges, and measure their bytes."""
        starts = nest(starts_of(ranges))
        frame = self._spark.read.format("kafka").load(
            **self._options,
            assign=json.dumps({topic: list(partitions) for topic, partitions in starts.items()}),
            startingOffsets=json.dumps(starts),
            endingOffsets=json.dumps(nest(ends_of(ranges))),
        )
        records = None
        try:
            records = FrameRecords(
                ranges, frame.coalesce(self._spark.sparkContext.defaultParallelism), self._shows_headers
            )
            sizes = "ifnull(sum(ifnull(length(key), 0) + ifnull(length(value), 0)), 0)"
            measures = records.frame().selectExpr("count(*)", sizes, "unix_millis(min(timestamp))")
            [(records.count, size, records.oldest)] = measures.collect()
        except Exception as error:
            if records:
                records.close()
            # Spark's message can hold every client setting.
            causes = re.findall(r"[\w.]+(?:Exception|Error): .*", str(error)) or [str(error)]
            cause = self._settings.scrub(causes[-1])[:500]
            kind = UnavailableError if _BROKER_TROUBLE.search(str(error)) else BatchError
            raise kind(
                f"Spark could not read {listed(ranges)}: {cause}. No position moved. Check that the "
                "executors can reach the brokers, and that the records' timestamps are in milliseconds."
            ) from None
        return records, size + _BYTES_PER_ROW * records.count
