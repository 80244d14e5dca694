"""How fast each contender drains a backlog, and in how much memory."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.backlog import MEMORY, RATE, STEADY_RATE, drain
from benchmarks.contenders import ARROW, CEILING, SPARK, SPARK_CONNECTOR, SPARK_JDBC, STREAMS
from benchmarks.lab import Lab
from benchmarks.report import Column, Report, Row, medians
from benchmarks.workloads import ORDERS

_SLOW_SECONDS = 60
_COLUMNS = (
    RATE,
    STEADY_RATE,
    Column("seconds", "last row, s", 2),
    Column("first_row_seconds", "first row, s", 2),
    MEMORY,
    Column("cpu_seconds", "CPU, s", 1),
    Column("repeats", "runs"),
)


def run(lab: Lab) -> Iterator[Report]:
    report = Report("throughput", {"records": lab.records, "partitions": ORDERS.partitions}, _COLUMNS)
    encoded = lab.directory / "rows.bin"
    contenders = lab.chosen(*STREAMS, CEILING.having(file=str(encoded)))
    runs: dict[str, list[Row]] = {contender.name: [] for contender in contenders}
    with lab.topic(ORDERS, lab.records) as topic:
        topic.fill()
        report.settings["bytes_per_record"] = round(topic.size / topic.count)
        if CEILING.name in runs:
            lab.database.export_binary(ORDERS, lab.records, encoded)
            report.notes.append("ceiling is one binary COPY of rows encoded beforehand, with no Kafka.")
        # Interleaved, so that a slow spell of the machine falls on everyone.
        for repeat in range(lab.repeats):
            for contender in contenders:
                done = runs[contender.name]
                if not done or done[0]["seconds"] <= _SLOW_SECONDS:
                    with lab.attempt(f"throughput {repeat + 1}/{lab.repeats}: {contender.name}"):
                        done.append(drain(lab, contender, topic).figures())
                elif repeat == 1:
                    report.notes.append(f"{contender.name} ran once, as it took over {_SLOW_SECONDS} s.")
    encoded.unlink(missing_ok=True)

    report.rows = {name: medians(done) for name, done in runs.items() if done}
    for column in RATE, MEMORY:
        for name in report.rows:
            if not name.startswith("offsets") and (column is RATE or name != CEILING.name):
                report.compare(column, ARROW.name, name)
    for contender in SPARK, SPARK_CONNECTOR:
        for column in RATE, STEADY_RATE:
            report.compare(column, contender.name, SPARK_JDBC.name)
    yield report
