"""Quix Streams with its PostgreSQL sink. At least once. It scales by processes, so each core gets one."""

from __future__ import annotations

import json
import sys
from multiprocessing import Process
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from quixstreams import Application
from quixstreams.sinks.community.postgresql import PostgreSQLSink


def consume(job: dict[str, Any], number: int) -> None:
    app = Application(
        broker_address=job["kafka"],
        consumer_group=job["name"],
        auto_offset_reset="earliest",
        commit_interval=job["options"]["interval"],
        # A poll that waits longer would delay the commit.
        consumer_poll_timeout=job["options"]["interval"],
        consumer_extra_config={
            # A restart waits this long for the killed members to leave the group.
            "session.timeout.ms": 6000,
            # The first process learns of the second at its next heartbeat.
            "heartbeat.interval.ms": 500,
            # By default librdkafka rests a second whenever its queue is full.
            "fetch.queue.backoff.ms": 10,
        },
        state_dir=f"{job['state']}-{number}",
        loglevel="WARNING",
        processing_guarantee="exactly-once" if job["sink"] == "kafka" else "at-least-once",
        producer_extra_config={"compression.type": "lz4"},
    )
    if job["sink"] == "kafka":
        copies = app.topic(job["copies"], value_serializer="bytes")
        app.dataframe(app.topic(job["topic"], value_deserializer="bytes")).to_topic(copies)
        return app.run()
    sink = PostgreSQLSink(
        **job["postgres"], table_name=job["tables"][0], schema_auto_update=False, include_metadata=False
    )
    rows = app.dataframe(app.topic(job["topic"], value_deserializer="json"))
    rows.filter(lambda row: row["cents"] > 0).sink(sink)
    return app.run()


def main(job: dict[str, Any]) -> None:
    workers = [Process(target=consume, args=(job, n), daemon=True) for n in range(job["cores"])]
    for worker in workers:
        worker.start()
    wait([worker.sentinel for worker in workers])
    sys.exit("A worker ended.")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[-1]).read_text()))
