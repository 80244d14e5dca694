"""Structured Streaming's own file and Delta sinks, which are exactly once."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from spark_jdbc_job import orders, session

_DELTA = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    # One task for each of two cores.
    "spark.databricks.delta.snapshotPartitions": "2",
    "spark.sql.shuffle.partitions": "2",
}


def main(connector: str, delta: str, excluded: str, job: dict[str, Any]) -> None:
    is_delta = job["sink"] == "delta"
    with_delta = {"spark.jars.packages": f"{connector},{delta}", "spark.jars.excludes": excluded, **_DELTA}
    spark = session(job, with_delta if is_delta else {"spark.jars.packages": connector})
    writer = orders(spark, job).writeStream.format("delta" if is_delta else "parquet")
    writer.option("checkpointLocation", job["state"]).start(job["lake"]).awaitTermination()


if __name__ == "__main__":
    main(*sys.argv[1:4], json.loads(Path(sys.argv[-1]).read_text()))
