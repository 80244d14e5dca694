"""What the conveniences cost: `offsets run` against a handler, and every listener against none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.backlog import RATE, STEADY_RATE, drain
from benchmarks.contenders import ARROW
from benchmarks.lab import Lab
from benchmarks.report import Report, Row, medians
from benchmarks.workloads import ORDERS
from offsets.testing.redis import LocalRedis


def run(lab: Lab) -> Iterator[Report]:
    report = Report("overheads", {"records": lab.records // 2}, (RATE, STEADY_RATE))
    redis = LocalRedis(lab.directory)
    variants: dict[str, dict[str, Any]] = {
        "handler": {},
        "run": {"command_line": True},
        "listeners": {"redis": redis.url},
    }
    runs: dict[str, list[Row]] = {name: [] for name in variants}
    with redis, lab.topic(ORDERS, report.settings["records"]) as topic:
        topic.fill()
        for arrow in lab.chosen(ARROW) * (2 * lab.repeats - 1):
            for name, options in variants.items():
                with lab.attempt(f"overheads: {name}"):
                    runs[name].append(drain(lab, replace(arrow.having(**options), name=name), topic).figures())
    report.rows = {name: medians(done) for name, done in runs.items() if done}
    for name in "run", "listeners":
        for column in RATE, STEADY_RATE:
            report.compare(column, name, "handler")
    yield report
