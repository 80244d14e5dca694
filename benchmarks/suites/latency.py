"""The time from producing a record to the commit of its row, at a steady rate that everyone can follow."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from benchmarks.contenders import SPARK_JDBC, STREAMS, Contender
from benchmarks.lab import Lab
from benchmarks.report import Column, Report, Row
from benchmarks.workloads import ORDERS

_RATE = 1000
_SHORT_INTERVAL = 0.05
_COLUMNS = Column("p50_milliseconds", "p50, ms"), Column("p99_milliseconds", "p99, ms")


def run(lab: Lab) -> Iterator[Report]:
    measured = max(3 * _RATE, lab.records // 600)
    report = Report("latency", {"records_per_second": _RATE, "records": measured}, _COLUMNS)
    for contender in lab.chosen(*STREAMS):
        variants = {contender.name: contender}
        # Each peer gets the short interval too. Spark's default trigger has no pause to shorten.
        if contender is not SPARK_JDBC:
            label = f"{contender.name}, interval {_SHORT_INTERVAL} s"
            variants[label] = contender.having(interval=_SHORT_INTERVAL)
        for label, variant in variants.items():
            with lab.attempt(f"latency: {label}"):
                report.rows[label] = _measure(lab, variant, measured)
    report.notes.append("A row that names no interval has the settings of the throughput suite.")
    yield report


def _measure(lab: Lab, contender: Contender, measured: int) -> Row:
    # The first records show that the job is up, and the next ones warm it.
    opening, warm_up = ORDERS.partitions, measured // 2
    with lab.topic(ORDERS, opening + warm_up + measured) as topic:
        values, job = list(topic.values()), lab.job(contender, topic)
        topic.send(values[:opening])
        with job.launch() as child:
            job.wait_for_id(child, 0)
            sent = dict(enumerate(topic.send_steadily(values[opening:], _RATE), opening))
            job.wait_for_all(child)
        topic.check_delivered()
    committed = lab.database.commit_times(ORDERS.tables[0])
    delays = [1000 * (committed[number] - at) for number, at in sent.items()][warm_up:]
    percentiles = statistics.quantiles(delays, n=100)
    return {"p50_milliseconds": percentiles[49], "p99_milliseconds": percentiles[98]}
