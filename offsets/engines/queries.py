"""What a `StructuredStream` needs to know of its DataFrame."""

from __future__ import annotations

from pyspark.sql import DataFrame

from offsets.decoding import JsonDecoder
from offsets.engines import SetAside
from offsets.engines.connector import FrameRecords
from offsets.engines.session import use_this_python
from offsets.errors import ConfigError
from offsets.kafka.settings import KafkaArgument, KafkaSettings, connection_settings
from offsets.model import Ranges


def source_settings(frame: DataFrame, given: KafkaArgument | None) -> KafkaSettings:
    """How to reach the cluster that `frame` reads."""
    leaves = frame._jdf.queryExecution().analyzed().collectLeaves()
    sources = []
    for leaf in (leaves.apply(index) for index in range(leaves.size())):
        if leaf.nodeName() == "StreamingRelationV2" and leaf.extraOptions().containsKey("kafka.bootstrap.servers"):
            sources.append({name.lower(): value for name, value in leaf.extraOptions().asCaseSensitiveMap().items()})
    if len({source["kafka.bootstrap.servers"] for source in sources}) != 1:
        raise ConfigError("frame must read Kafka, with the same kafka.bootstrap.servers in each Kafka source.")
    if any(source.get("failondataloss", "true").lower() != "true" for source in sources):
        raise ConfigError("The frame's source sets failOnDataLoss=false, which loses records in silence. Remove it.")
    if any("kafka.isolation.level" not in source for source in sources):
        raise ConfigError(
            "By Spark's default the frame would read aborted transactions too. Give its Kafka source "
            "the option kafka.isolation.level=read_committed; the checkpoint stays valid."
        )
    use_this_python(frame.sparkSession)
    return KafkaSettings(given or connection_settings(sources[0]))


class QueryOutput(FrameRecords):
    """One batch of a query's output, computed whole and once, however little of it the handler uses."""

    def __init__(self, ranges: Ranges, frame: DataFrame) -> None:
        super().__init__(ranges, frame)
        try:
            self.count = self._rows.count()
        except BaseException:
            self.close()
            raise

    def decoded(self, decoder: JsonDecoder, set_aside: SetAside | None) -> DataFrame:
        if not self.has_kafka_columns:
            raise ConfigError("json() needs the columns key, value, topic, partition and offset in the query's output.")
        return super().decoded(decoder, set_aside)
