"""What refused rows cost: the same records into a table that accepts all, and into one that refuses some."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa

import offsets
from benchmarks.lab import Lab
from benchmarks.report import Column, Report, Row, medians
from benchmarks.topics import Topic
from benchmarks.workloads import ORDERS
from offsets.model import new_token

_SECONDS = Column("seconds", "seconds", 2)
_SCHEMA = pa.schema((name, pa.int64() if kind == "long" else pa.string()) for name, kind in ORDERS.kinds.items())


class _Case(NamedTuple):
    name: str
    record_count: int
    # One record in this many is refused.
    period: int
    # Loads the topic as the named job, and returns the seconds that it took.
    load: Callable[[Lab, Topic, str], float]
    setup: str = ""


def _time_command(lab: Lab, topic: Topic, job: str) -> float:
    """From the start of the process to its end."""
    source = "--bootstrap-server", lab.kafka.servers, "--topic", topic.name, "--until", "caught_up"
    target = "--store", lab.database.url, "--table", "orders", "--key", "id", "--dead-letters"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "offsets", "run", job, *source, *target], check=True, capture_output=True)
    return time.perf_counter() - start


def _time_batch(lab: Lab, topic: Topic, job: str) -> float:
    """From the first call of the handler to the end of the run, whose one batch has been read by then."""
    call_times = []

    def append(batch: offsets.Batch) -> None:
        call_times.append(time.perf_counter())
        batch.append(batch.json(_SCHEMA), "orders", on_error="dead_letter")

    stream = offsets.DirectStream(
        job, kafka=lab.kafka.servers, topics=topic.name, store=lab.database.url, engine="arrow", max_offsets=topic.count
    )
    stream.run(append, until="caught_up")
    return time.perf_counter() - call_times[0]


_CASES = (
    _Case("offsets run --key", 5000, 5, _time_command, "ALTER TABLE orders ADD PRIMARY KEY (id)"),
    _Case("append", 200_000, 100, _time_batch),
)


def run(lab: Lab) -> Iterator[Report]:
    for case in _CASES:
        report = Report(f"refusals: {case.name}", {"records": case.record_count, "period": case.period}, [_SECONDS])
        # Both tables evaluate a CHECK. No remainder equals the period.
        remainders = {"none refused": case.period, "some refused": 0}
        runs: dict[str, list[Row]] = {name: [] for name in remainders}
        with lab.topic(ORDERS, case.record_count) as topic:
            topic.fill()
            for name in [*remainders] * (2 * lab.repeats - 1):
                runs[name].append({_SECONDS.key: _time_case(lab, case, topic, remainders[name])})
        report.rows = {name: medians(done) for name, done in runs.items()}
        report.compare(_SECONDS, "some refused", "none refused")
        yield report


def _time_case(lab: Lab, case: _Case, topic: Topic, remainder: int) -> float:
    database, job = lab.database, f"refusals-{new_token()}"
    database.reset(ORDERS, ())
    database.connection.execute(f"ALTER TABLE orders ADD CHECK (id % {case.period} <> {remainder}); {case.setup}")
    seconds = case.load(lab, topic, job)
    refused_count = 0 if remainder else topic.count // case.period
    found = database.value("SELECT count(*) FROM orders"), len(list(offsets.Jobs(database.url).dead_letters(job)))
    if found != (expected := (topic.count - refused_count, refused_count)):
        raise offsets.OffsetsError(f"{case.name} left {found} rows and dead letters; expected {expected}.")
    return seconds
