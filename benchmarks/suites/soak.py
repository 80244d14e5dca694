"""Many small batches in one run. The second tenth of the run is set beside the last."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import psutil

from benchmarks.contenders import ARROW, SPARK, Contender
from benchmarks.lab import Lab
from benchmarks.report import Column, Report, Row
from benchmarks.workloads import ORDERS

_BATCH = 16
_COLUMNS = (
    Column("megabytes", "MB"),
    Column("threads", "threads"),
    Column("handles", "file handles"),
    Column("yardstick_milliseconds", "fixed task, ms", 2),
    Column("milliseconds", "batch, ms", 1),
)


def run(lab: Lab) -> Iterator[Report]:
    batches = {ARROW.name: max(100, lab.records // 300), SPARK.name: max(100, lab.records // 2000)}
    report = Report("soak", batches, _COLUMNS)
    for engine in lab.chosen(ARROW, SPARK):
        with lab.attempt(f"soak: {engine.name}"):
            early, late = f"{engine.name}, early", f"{engine.name}, late"
            tenths = _soak(lab, engine, batches[engine.name])
            report.rows[early], report.rows[late] = tenths[1], tenths[-1]
            trend = ", ".join(f"{each['milliseconds']:.0f}" for each in tenths)
            report.notes.append(f"{engine.name}, batch ms in each tenth: {trend}")
            for column in _COLUMNS:
                report.compare(column, late, early)
    yield report


def _yardstick() -> float:
    """The milliseconds that the same work takes now. On a shared machine they drift, and batch times with them."""
    start = time.thread_time()
    json.loads(json.dumps([{"number": number} for number in range(3000)]))
    return 1000 * (time.thread_time() - start)


def _soak(lab: Lab, engine: Contender, batches: int) -> list[Row]:
    readings: list[tuple[float, ...]] = []

    def is_done() -> bool:
        time.sleep(0.5)
        done = lab.database.value(f"SELECT coalesce(max(last_batch), 0) FROM offsets_jobs WHERE job = '{job.name}'")
        with suppress(psutil.NoSuchProcess):
            tree = [top := psutil.Process(child.process.pid), *top.children(recursive=True)]
            each = [(one.memory_info().rss / 1e6, one.num_threads(), one.num_fds()) for one in tree]
            readings.append((done, *map(sum, zip(*each, strict=True)), _yardstick()))
        return bool(done >= batches)

    with lab.topic(ORDERS, batches * _BATCH) as topic:
        topic.fill()
        with (job := lab.job(engine.having(max_offsets=_BATCH), topic)).launch() as child:
            child.wait_for(is_done, "the last batch", 3600)
        topic.check_delivered()
    cycles = [1000 * (after.at - before.at) for before, after in pairwise(lab.database.commits(ORDERS.tables))]

    def tenth(number: int) -> Row:
        first, last = batches * number // 10, batches * (number + 1) // 10
        within = [each[1:] for each in readings if first <= each[0] <= last] or [readings[-1][1:]]
        figures = [*zip(*within, strict=True), cycles[first:last]]
        return {column.key: statistics.median(values) for column, values in zip(_COLUMNS, figures, strict=True)}

    return [tenth(number) for number in range(10)]
