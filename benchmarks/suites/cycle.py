"""The fixed cost of a batch: the time from one small batch's commit to the next, with a backlog waiting."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.backlog import drain
from benchmarks.contenders import ARROW, SPARK, SPARK_CONNECTOR, SPARK_JDBC
from benchmarks.database import Commit
from benchmarks.lab import Lab
from benchmarks.report import Column, Report
from benchmarks.workloads import ORDERS

_BATCH = 1000
_CYCLE = Column("milliseconds", "median cycle, ms", 1)


def run(lab: Lab) -> Iterator[Report]:
    batches = max(30, lab.records // 40 // _BATCH)
    warm_up = batches // 3
    report = Report("cycle", {"records_per_batch": _BATCH, "batches": batches, "warm_up": warm_up}, [_CYCLE])
    with lab.topic(ORDERS, batches * _BATCH) as topic:
        topic.fill()
        for contender in lab.chosen(ARROW, SPARK, SPARK_CONNECTOR, SPARK_JDBC):
            with lab.attempt(f"cycle: {contender.name}"):
                commits = drain(lab, contender.having(max_offsets=_BATCH), topic).commits
                cycles = [end - start for start, end in pairwise(_batch_ends(commits))][warm_up:]
                report.rows[contender.name] = {_CYCLE.key: 1000 * statistics.median(cycles)}
    for contender in ARROW, SPARK, SPARK_CONNECTOR:
        report.compare(_CYCLE, contender.name, SPARK_JDBC.name)
    yield report


def _batch_ends(commits: list[Commit]) -> Iterator[float]:
    """Spark's JDBC writer commits once per task, so a batch may take several commits."""
    rows = 0
    for commit in commits:
        if (rows + commit.rows) // _BATCH > rows // _BATCH:
            yield commit.at
        rows += commit.rows
