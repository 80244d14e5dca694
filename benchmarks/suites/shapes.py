"""Inputs that nothing was tuned on, and the job at rest."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.backlog import MEMORY, RATE, STEADY_RATE, drain
from benchmarks.contenders import ARROW, SPARK, SPARK_JDBC, Contender
from benchmarks.install import output_of
from benchmarks.lab import Lab
from benchmarks.report import Column, Report, Row
from benchmarks.workloads import NESTED, ORDERS, TWO_TABLES, WIDE, large_values
from offsets import OffsetsError

_MANY_PARTITIONS = replace(ORDERS, partitions=1000)
# Each with the divisor that turns --records into its number of records.
_SHAPES = {
    "1 partition": (replace(ORDERS, partitions=1), 6),
    "1,000 partitions": (_MANY_PARTITIONS, 6),
    "10 kB values": (large_values(10_000), 200),
    "1 MB values": (large_values(1_000_000), 20_000),
    "nested JSON": (NESTED, 12),
    "100 columns": (WIDE, 60),
    "two tables": (TWO_TABLES, 6),
}
# Spark caps a batch by records, so large ones need a lower cap to fit its default heap.
_SPARK_JDBC_BATCH_BYTES = 64 << 20
_RECORDS = Column("records", "records")
_MEDIAN = Column("seconds", "median, s", 3)


def run(lab: Lab) -> Iterator[Report]:
    if engines := lab.chosen(ARROW, SPARK):
        yield _idle(lab, engines)
        yield _show(lab, engines[0])
    if contenders := lab.chosen(ARROW, SPARK, SPARK_JDBC):
        yield _shapes(lab, contenders)


def _shapes(lab: Lab, contenders: list[Contender]) -> Report:
    columns = _RECORDS, RATE, STEADY_RATE, Column("megabytes_per_second", "MB/s", 1), MEMORY
    report = Report("shapes", {"scale": lab.records}, columns)
    for shape, (workload, divisor) in _SHAPES.items():
        with lab.topic(workload, max(10, lab.records // divisor)) as topic:
            topic.fill()
            for contender in contenders:
                if contender is SPARK_JDBC:
                    fitting = _SPARK_JDBC_BATCH_BYTES * topic.count // topic.size
                    contender = contender.having(max_offsets=min(contender.options["max_offsets"], fitting))
                label = f"{shape}: {contender.name}"
                with lab.attempt(label):
                    report.rows[label] = {"records": topic.count, **drain(lab, contender, topic).figures()}
        for engine in ARROW, SPARK:
            report.compare(RATE, f"{shape}: {engine.name}", f"{shape}: {SPARK_JDBC.name}")
    return report


def _idle(lab: Lab, engines: list[Contender]) -> Report:
    seconds = max(4, min(20, lab.records // 300_000))
    columns = Column("cpu_percent", "% of a core", 2), Column("ledger_rows_added", "ledger rows added")
    report = Report("idle", {"seconds": seconds}, columns)
    with lab.topic(ORDERS, 1000) as topic:
        topic.fill()
        for engine in engines:
            with lab.attempt(f"idle: {engine.name}"):
                job = lab.job(engine, topic)
                with job.launch() as child:
                    usage = job.wait_for_all(child)
                    # The JVM goes on compiling for a while after its last batch.
                    time.sleep(seconds / 2)
                    cpu, ledger = usage.cpu_seconds(), _ledger_rows(lab)
                    time.sleep(seconds)
                    if child.process.poll() is not None:
                        raise OffsetsError(f"The idle job ended:\n{child.output[-3000:]}")
                    cpu, ledger = usage.cpu_seconds() - cpu, _ledger_rows(lab) - ledger
                topic.check_delivered()
                report.rows[engine.name] = {"cpu_percent": 100 * cpu / seconds, "ledger_rows_added": ledger}
    return report


def _ledger_rows(lab: Lab) -> int:
    return int(lab.database.value("SELECT count(*) FROM offsets_batches"))


def _show(lab: Lab, engine: Contender) -> Report:
    partitions = _MANY_PARTITIONS.partitions
    report = Report("show", {"partitions": partitions}, [_MEDIAN])
    with lab.topic(_MANY_PARTITIONS, partitions) as topic, lab.attempt("show"):
        topic.fill()
        job = drain(lab, engine, topic).job
        report.rows = _time_in_turn(
            {
                "show": ("-m", "offsets", "show", job, "--json", "--store", lab.database.url),
                "imports": ("-c", "import sqlalchemy, confluent_kafka"),
            }
        )
    report.compare(_MEDIAN, "show", "imports")
    return report


def _time_in_turn(commands: dict[str, tuple[str, ...]]) -> dict[str, Row]:
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(7):
        for name, arguments in commands.items():
            start = time.perf_counter()
            output_of(sys.executable, *arguments)
            seconds[name].append(time.perf_counter() - start)
    return {name: {_MEDIAN.key: statistics.median(values)} for name, values in seconds.items()}
