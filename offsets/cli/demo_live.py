"""Live jobs for `demo --ui`: one healthy, one with bad records, one that falls behind and one that has failed."""

from __future__ import annotations

import json
import math
import random
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa

from offsets.batch import Batch
from offsets.cli.demo import demo_store
from offsets.cli.output import say
from offsets.errors import OffsetsError
from offsets.stream import DirectStream
from offsets.testing.kafka import LocalKafka

_SCHEMA = pa.schema([("id", pa.int64()), ("cents", pa.int64())])
_MOST_SECONDS = 3600


def _feed(kafka: LocalKafka, over: threading.Event) -> None:
    producer, start, number = kafka.producer(), time.monotonic(), 0
    while not over.wait(0.1) and (elapsed := time.monotonic() - start) < _MOST_SECONDS:
        for _ in range(round(60 + 30 * math.sin(elapsed / 5) + random.uniform(0, 20))):
            number += 1
            order = json.dumps({"id": number, "cents": random.randrange(100, 9999)})
            producer.produce("orders", order)
            producer.produce("payments", order[:-4] if number % 1500 == 0 else order)
        producer.poll(0)


def run_live_demo(store_url: str | None, show_page: Callable[[str], None]) -> None:
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="offsets-demo-")))
        url, _, table = demo_store(store_url, folder, cleanup)
        say("Starting a Kafka broker and four jobs. Ctrl-C ends them.")
        kafka, over = cleanup.enter_context(LocalKafka(folder / "kafka")), threading.Event()

        def in_background(work: Callable[[], object], stop: Callable[[], None]) -> None:
            (thread := threading.Thread(target=work)).start()
            cleanup.callback(thread.join)
            cleanup.callback(stop)

        def start(job: str, topic: str, on_error: str = "fail", pause: float = 0, cap: int | None = None) -> None:
            name = f"{job}-{table}" if store_url else job
            stream = DirectStream(name, kafka=kafka.servers, topics=[topic], store=url, engine="arrow", max_offsets=cap)

            def load(batch: Batch) -> None:
                time.sleep(pause)
                batch.append(batch.json(_SCHEMA, on_error=on_error), table)

            def run() -> None:
                with suppress(OffsetsError):  # The page shows it.
                    stream.run(load)

            in_background(run, stream.stop)

        for topic in ("orders", "payments"):
            kafka.create_topic(topic, partitions=4)
        in_background(lambda: _feed(kafka, over), over.set)
        start("orders", "orders")
        start("payments", "payments", on_error="dead_letter")
        start("order-analytics", "orders", pause=1, cap=250)
        start("payment-audit", "payments")
        show_page(url)
