"""Runs offsets and its peers in turn on a local Kafka and Postgres, and checks every row."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import results
from benchmarks.contenders import CEILING, JOBS, SPARK_STREAMING, STREAMS
from benchmarks.install import output_of, python_with
from benchmarks.lab import open_lab
from benchmarks.suites import (
    commands,
    crash,
    cycle,
    latency,
    memory,
    overheads,
    refusals,
    shapes,
    sinks,
    soak,
    throughput,
)
from offsets import OffsetsError

SUITES = {
    suite.__name__.rpartition(".")[2]: suite
    for suite in (throughput, cycle, latency, crash, shapes, memory, sinks, refusals, overheads, commands, soak)
}
HERE = JOBS.parent


def parse_arguments() -> argparse.Namespace:
    suites, names = [*SUITES, "chart"], [contender.name for contender in (*STREAMS, SPARK_STREAMING, CEILING)]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", default=suites, help=f"{', '.join(suites)}; default: all")
    add("--records", type=int, default=6_000_000, metavar="N", help="for throughput; others take a share")
    add("--repeats", type=int, default=3, metavar="N", help="runs of each contender in throughput")
    add("--only", type=lambda text: text.split(","), default=[], metavar="NAME,...", help=", ".join(names))
    add("--results", type=Path, default=HERE / "results.json", metavar="PATH", help="figures are merged in")
    add("--chart", type=Path, default=HERE.parent / "docs" / "benchmark.png", metavar="PATH")
    arguments = parser.parse_args()
    for given, known in (arguments.suites, suites), (arguments.only, names):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    if arguments.records < 1000 or arguments.repeats < 1:
        parser.error("--records must be 1000 or more, and --repeats 1 or more.")
    return arguments


def measure(suites: list[str], arguments: argparse.Namespace) -> list[str]:
    """Returns the runs that failed."""
    with open_lab(arguments.records, arguments.repeats, arguments.only) as lab:
        for suite in suites:
            for report in SUITES[suite].run(lab):
                if report.rows:
                    report.show()
                    results.save(arguments.results, report, lab)
        return lab.failures


def main() -> None:
    arguments = parse_arguments()
    # Unwind, so that gigabytes of server data are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    suites = [suite for suite in arguments.suites if suite in SUITES]
    try:
        failures = measure(suites, arguments) if suites else []
        if "chart" in arguments.suites:
            python = python_with("matplotlib", "matplotlib>=3.8,<4")
            print(output_of(python, HERE / "chart.py", arguments.results, arguments.chart))
    except OffsetsError as error:
        sys.exit(str(error))
    if failures:
        sys.exit(f"These runs failed: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
