"""Each sink beside the usual way to do the same."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import product

from benchmarks.backlog import RATE, STEADY_RATE
from benchmarks.contenders import ARROW, FLINK, QUIX, SPARK, SPARK_JDBC, SPARK_STREAMING, Contender
from benchmarks.destinations import DESTINATIONS
from benchmarks.lab import Lab
from benchmarks.report import Report, Row
from benchmarks.topics import Topic
from benchmarks.workloads import ORDERS

_PEERS = {"upsert": [SPARK_JDBC], "kafka": [FLINK, QUIX], "files": [SPARK_STREAMING], "delta": [SPARK_STREAMING]}
_LONGEST_RUN = 600


def run(lab: Lab) -> Iterator[Report]:
    with lab.topic(ORDERS, lab.records // 3) as topic:
        topic.fill()
        for sink, peers in _PEERS.items():
            report = Report(f"sink: {sink}", {"records": topic.count}, (RATE, STEADY_RATE))
            for contender in lab.chosen(ARROW, SPARK, *peers):
                with lab.attempt(f"{sink}: {contender.name}"):
                    report.rows[contender.name] = _drain(lab, contender, topic, sink)
            for engine, peer, column in product((ARROW, SPARK), peers, report.columns):
                report.compare(column, engine.name, peer.name)
            yield report


def _drain(lab: Lab, contender: Contender, topic: Topic, sink: str) -> Row:
    job = lab.job(contender, topic, sink)
    sightings: list[tuple[float, float]] = []

    def is_full() -> bool:
        time.sleep(0.05)
        if share := destination.progress():
            sightings.append((time.time(), share))
        return share >= 1

    with DESTINATIONS[sink](lab, job) as destination:
        launched_at = time.time()
        with job.launch() as child:
            child.wait_for(is_full, "every record", _LONGEST_RUN)
        destination.check()
    (first_at, first_share), (last_at, _) = sightings[0], sightings[-1]
    steady = topic.count * (1 - first_share) / (last_at - first_at) if last_at > first_at else None
    return {RATE.key: topic.count / (last_at - launched_at), STEADY_RATE.key: steady}
