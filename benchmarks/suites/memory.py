"""Peak memory with a backlog, and with one ten times as large."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.backlog import MEMORY, RATE, drain
from benchmarks.contenders import ARROW, SPARK, Program
from benchmarks.lab import Lab
from benchmarks.report import Column, Report
from benchmarks.workloads import ORDERS


def _with_half_the_heap() -> Program:
    program = SPARK.install()
    return replace(program, command=("env", "SPARK_DRIVER_MEMORY=512m", *program.command))


# A JVM grows into whatever heap it is allowed. Only a heap that both backlogs fill shows what they need.
_SPARK_SMALL_HEAP = replace(SPARK, name="offsets-spark-512m", install=_with_half_the_heap)


def run(lab: Lab) -> Iterator[Report]:
    if not (engines := lab.chosen(ARROW, SPARK)):
        return
    if SPARK in engines:
        engines.append(_SPARK_SMALL_HEAP)
    report = Report("backlog", {"records": lab.records}, (Column("records", "records"), RATE, MEMORY))
    for times in 1, 10:
        with lab.topic(ORDERS, lab.records * times) as topic:
            topic.fill()
            for engine in engines:
                label = f"{engine.name}, {times}x"
                with lab.attempt(f"backlog: {label}"):
                    report.rows[label] = {"records": topic.count, **drain(lab, engine, topic).figures()}
    for engine in engines:
        report.compare(MEMORY, f"{engine.name}, 10x", f"{engine.name}, 1x")
    yield report
