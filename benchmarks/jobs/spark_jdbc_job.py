"""Spark Structured Streaming with foreachBatch and the JDBC writer. At least once."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import psycopg
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as f


def ddl(kind: Any) -> str:
    if isinstance(kind, dict):
        return "struct<" + ", ".join(f"`{name}`: {ddl(inner)}" for name, inner in kind.items()) + ">"
    return f"array<{ddl(kind[0])}>" if isinstance(kind, list) else kind


def session(job: dict[str, Any], settings: dict[str, str]) -> SparkSession:
    quiet = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    return SparkSession.builder.appName(job["name"]).config(map=quiet | settings).getOrCreate()


def orders(spark: SparkSession, job: dict[str, Any]) -> DataFrame:
    reading = {
        "kafka.bootstrap.servers": job["kafka"],
        "subscribe": job["topic"],
        "startingOffsets": "earliest",
        "maxOffsetsPerTrigger": job["options"]["max_offsets"],
        # The settings that offsets gives the same connector.
        "kafka.max.poll.records": 50_000,
        "kafka.fetch.max.wait.ms": 5,
    }
    decoded = f.from_json(f.col("value").cast("string"), ddl(job["fields"]))
    # With a plain select, Spark pushes the filter down and parses each value twice.
    return (
        spark.readStream.format("kafka").options(**reading).load().select(f.inline(f.array(decoded))).where("cents > 0")
    )


def add_up(url: str, rows: DataFrame) -> None:
    """Summed in Spark, then one ON CONFLICT statement for each 10,000 users, as arrays."""
    totals = rows.groupBy("user").agg(f.count("*"), f.sum("cents")).toArrow()
    with psycopg.connect(url) as connection:
        for part in totals.to_batches(10_000):
            connection.execute(
                'INSERT INTO totals SELECT * FROM unnest(%b::int8[], %b::int8[], %b::int8[]) ON CONFLICT ("user") '
                "DO UPDATE SET orders = totals.orders + excluded.orders, cents = totals.cents + excluded.cents",
                [column.to_pylist() for column in part.columns],
            )


def main(connector: str, driver: str, job: dict[str, Any]) -> None:
    settings = {"spark.jars.packages": connector, "spark.driver.extraClassPath": driver}
    spark = session(job, settings | {"spark.sql.shuffle.partitions": str(job["cores"])})
    postgres, fields, tables = job["postgres"], job["fields"], job["tables"]
    writing = {
        "url": "jdbc:postgresql://{host}:{port}/{dbname}".format(**postgres),
        "user": postgres["user"],
        "password": postgres["password"],
        "driver": "org.postgresql.Driver",
        "batchsize": 10_000,
        "reWriteBatchedInserts": "true",
        # Each task opens a connection, so more tasks than cores only cost time.
        "numPartitions": job["cores"],
    }
    if nested := [name for name, kind in fields.items() if not isinstance(kind, str)]:
        # Lets text into a jsonb column.
        writing["stringtype"] = "unspecified"

    def load(rows: DataFrame, _: int) -> None:
        if job["sink"] == "upsert":
            return add_up(job["url"], rows)
        if len(tables) > 1:
            rows.persist()
        for table in tables:
            rows.write.format("jdbc").options(**writing, dbtable=table).mode("append").save()
        if len(tables) > 1:
            rows.unpersist()
        return None

    (
        orders(spark, job)
        .select(*(f.to_json(name).alias(name) if name in nested else name for name in fields))
        .writeStream.foreachBatch(load)
        .option("checkpointLocation", job["state"])
        .start()
        .awaitTermination()
    )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(Path(sys.argv[-1]).read_text()))
