"""The demo's job. It holds one batch open, so that the demo's signals arrive inside it."""

from __future__ import annotations

import sys

import offsets
from offsets.testing.faults import hold_until_stopped


def main(name: str, servers: str, batch_size: str, held_batch: str) -> None:
    spark = offsets.spark_session(name, config={"spark.master": "local[2]", "spark.ui.enabled": "false"})
    stream = offsets.DirectStream(name, kafka=servers, topics=["orders"], engine=spark, max_offsets=int(batch_size))

    def load(batch: offsets.Batch) -> None:
        batch.append(batch.json("id long, cents long").where("cents > 0"), name)
        if batch.number == int(held_batch):
            print(f"holding batch {batch.number}", flush=True)
            hold_until_stopped(stream)

    stream.run(load)


if __name__ == "__main__":
    main(*sys.argv[1:])
