"""Streaming queries. As a script, runs the windowed one until it is killed at a step."""

import sys

import offsets
from offsets.testing import faults


def source(spark, servers, topic, **options):
    given = {
        "kafka.bootstrap.servers": servers,
        "kafka.isolation.level": "read_committed",
        "kafka.fetch.max.wait.ms": 5,
    }
    return (
        spark.readStream.format("kafka")
        .options(**{"subscribe": topic, "startingOffsets": "earliest"} | given | options)
        .load()
    )


def windowed(spark, servers, topic):
    from pyspark.sql.functions import expr, window

    events = source(spark, servers, topic, maxOffsetsPerTrigger=8).withWatermark("timestamp", "2 seconds")
    totals = events.groupBy(window("timestamp", "5 seconds")).agg(expr("sum(bigint(string(value))) AS total"))
    return totals.selectExpr("unix_seconds(window.start) AS start", "total")


if __name__ == "__main__":
    servers, topic, store, checkpoint, step = sys.argv[1:]
    session = offsets.spark_session("windows", config={"spark.master": "local[2]", "spark.ui.enabled": "false"})
    stream = offsets.StructuredStream(
        "disturbed", windowed(session, servers, topic), checkpoint=checkpoint, store=store
    )
    with faults.at_step(step, faults.crash):
        stream.run(lambda batch: batch.append(batch.records, "disturbed"))
