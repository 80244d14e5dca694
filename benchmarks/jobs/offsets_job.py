"""offsets, on either engine. Nothing is tuned: the options are those that name the contender or the suite."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import offsets


def arrow_type(kind: Any) -> pa.DataType:
    if isinstance(kind, dict):
        return pa.struct({name: arrow_type(inner) for name, inner in kind.items()})
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[0]))
    return {"long": pa.int64(), "string": pa.string()}[kind]


def write(batch: offsets.Batch, job: dict[str, Any], paid: Any) -> None:
    if job["sink"] == "upsert":
        if isinstance(paid, pa.Table):
            amounts = paid.select(["user", "cents"]).append_column("orders", pa.repeat(1, len(paid)))
        else:
            amounts = paid.selectExpr("user", "cents", "1 AS orders")
        batch.upsert(amounts, "totals", key="user", merge={"orders": "sum", "cents": "sum"})
    elif job["sink"] == "files":
        batch.write_files(paid, job["lake"])
    elif job["sink"] == "delta":
        batch.write_delta(paid, job["lake"])
    else:
        for table in job["tables"]:
            batch.append(paid, table)


def every_listener(job: dict[str, Any], redis: str) -> list[offsets.monitor.Listener]:
    monitor = offsets.monitor
    # Nothing goes wrong, so no mail is sent.
    alerts = monitor.Alerts("mailto://127.0.0.1:9?from=job@example.org&to=team@example.org")
    return [monitor.RedisMetrics(redis), monitor.Prometheus(0), monitor.GroupMirror(job["name"]), alerts]


def main(job: dict[str, Any]) -> None:
    schema, options = pa.schema(arrow_type(job["fields"])), job["options"]
    if options.pop("command_line", False):
        from offsets.cli import app

        source = "--bootstrap-server", job["kafka"], "--topic", job["topic"]
        app(["run", job["name"], *source, "--table", job["tables"][0], "--store", job["url"]])
    if redis := options.pop("redis", None):
        options["listeners"] = every_listener(job, redis)

    def load(batch: offsets.Batch) -> None:
        if job["sink"] == "kafka":
            return batch.produce(batch.records.select(["key", "value"]), job["copies"])
        rows = batch.json(schema)
        return write(
            batch, job, rows.filter(pc.greater(rows["cents"], 0) if isinstance(rows, pa.Table) else "cents > 0")
        )

    store = offsets.GroupStore(job["name"]) if job["sink"] == "kafka" else job["url"]
    offsets.DirectStream(job["name"], kafka=job["kafka"], topics=[job["topic"]], store=store, **options).run(load)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[-1]).read_text()))
