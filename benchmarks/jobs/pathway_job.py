"""Pathway with its Kafka and Postgres connectors, and persistence on."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import pathway as pw


def main(job: dict[str, Any]) -> None:
    os.environ["PATHWAY_THREADS"] = str(job["cores"])
    # With neither a licence key nor a monitoring server, Pathway sends no telemetry.
    pw.set_license_key(None)
    pw.set_monitoring_config(server_endpoint=None)
    milliseconds = round(1000 * job["options"]["interval"])
    # Pathway keeps the name `id` for itself.
    columns = {
        f"field_{name}": pw.column_definition(dtype={"long": int, "string": str}[kind], name=name)
        for name, kind in job["fields"].items()
    }
    rows = pw.io.kafka.read(
        {
            "bootstrap.servers": job["kafka"],
            "group.id": job["name"],
            "auto.offset.reset": "earliest",
            # A restart waits this long for the killed member to leave the group.
            "session.timeout.ms": "6000",
            # By default librdkafka rests a second whenever its queue is full.
            "fetch.queue.backoff.ms": "10",
        },
        topic=job["topic"],
        format="json",
        schema=pw.schema_builder(columns),
        autocommit_duration_ms=milliseconds,
        max_backlog_size=100_000,
        name="orders",
    )
    pw.io.postgres.write(rows.filter(pw.this.cents > 0), job["postgres"], job["tables"][0])
    pw.run(
        monitoring_level=pw.MonitoringLevel.NONE,
        # The default mode, as operator persistence needs a licence key.
        persistence_config=pw.persistence.Config(pw.persistence.Backend.filesystem(job["state"])),
    )


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[-1]).read_text()))
