"""The demo: a real broker and a real Spark job, killed inside a batch."""

from __future__ import annotations

import json
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import text

from offsets.cli.output import print_jobs, say
from offsets.errors import ConfigError, OffsetsError
from offsets.java import java_command
from offsets.jobs import Jobs
from offsets.model import new_token
from offsets.stores import open_store
from offsets.stores.sql import SqlStore
from offsets.testing.kafka import LocalKafka
from offsets.testing.processes import Child

ORDERS, BATCH_SIZE = 30_000, 5_000


def demo_store(store_url: str | None, folder: Path, cleanup: ExitStack) -> tuple[str, SqlStore, str]:
    """The URL of a migrated store, the store, and the name of a new table in it."""
    java_command()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    url = store_url or f"sqlite:///{folder}/demo.db"
    store = cleanup.enter_context(open_store(url))
    if not isinstance(store, SqlStore):
        raise ConfigError("The demo writes a table, so its store must be Postgres or SQLite.")
    # Each demo has a cluster of its own, so in a lasting store it needs a job of its own.
    name = f"demo_{new_token()[:6]}" if store_url else "demo"
    store.migrate()
    with store.database.transaction(name) as connection:
        connection.execute(text(f"CREATE TABLE {name} (id bigint, cents bigint)"))
    return url, store, name


def run_demo(store_url: str | None) -> None:
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="offsets-demo-")))
        url, store, name = demo_store(store_url, folder, cleanup)

        def landed() -> tuple[int, int, int]:
            with store.database.reading() as connection:
                query = text(f"SELECT count(*), count(DISTINCT id), coalesce(sum(cents), 0) FROM {name}")
                rows, orders, cents = connection.execute(query).one()
            return rows, orders, int(cents)

        def launch(held_batch: int) -> Child:
            settings = {"OFFSETS_STORE": url, "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_DIRS": str(folder)}
            command = [sys.executable, "-m", "offsets.cli.demo_job", name, kafka.servers, BATCH_SIZE, held_batch]
            job = cleanup.enter_context(Child(command, folder / f"job-{held_batch}.log", settings))
            job.wait_for_output(f"holding batch {held_batch}", timeout=900)
            return job

        say("1. Starting a Kafka broker on loopback.")
        kafka = cleanup.enter_context(LocalKafka(folder / "kafka"))
        kafka.create_topic("orders", partitions=3)
        prices = [100 + number * 37 % 9900 for number in range(ORDERS)]
        orders = (json.dumps({"id": number, "cents": cents}).encode() for number, cents in enumerate(prices))
        kafka.produce("orders", orders, range(3))
        say(f"2. Produced {ORDERS:,} orders. Starting a Spark job that loads them into a table with no key.")

        launch(held_batch=3).kill()
        say(f"3. SIGKILL inside batch 3, after it wrote its rows. The table has {landed()[0]:,}. Restarting.")

        job = launch(held_batch=ORDERS // BATCH_SIZE)
        before = landed()[0]
        job.signal_group(signal.SIGTERM)
        code = job.wait()
        say(f"4. SIGTERM inside the last batch, at {before:,} rows. The job finished the batch and exited {code}.\n")

        print_jobs(Jobs(url).show(name))
        rows, distinct, cents = landed()
        print(f"\nproduced  {ORDERS:,} orders worth {sum(prices):,} cents")
        print(f"landed    {rows:,} rows worth {cents:,} cents")
        print(f"lost      {ORDERS - distinct:,}\nrepeated  {rows - distinct:,}", flush=True)
        if code or (rows, distinct, cents) != (ORDERS, ORDERS, sum(prices)):
            raise OffsetsError(f"The demo failed. Please report it, with the job's log:\n{job.output[-3000:]}")
        print("Each order landed exactly once.", flush=True)
        if store_url:
            say(f"The job and the table {name} stay in {store.location}.")
