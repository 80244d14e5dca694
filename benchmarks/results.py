"""The results file: every report, with the hardware and versions that it was measured on."""

from __future__ import annotations

import json
import os
import platform
import re
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.install import output_of
from benchmarks.lab import Lab
from benchmarks.report import Report
from offsets.java import java_command
from offsets.testing.kafka import KAFKA_VERSION


def save(path: Path, report: Report, lab: Lab) -> None:
    """Rows of an earlier run stay if its settings and hardware were the same. Ratios never mix two runs."""
    results = json.loads(path.read_text()) if path.exists() else {}
    conditions = {"settings": report.settings, "hardware": _hardware()}
    earlier = results.get(report.name, {})
    if any(earlier.get(key) != value for key, value in conditions.items()):
        earlier = {}
    now = datetime.now(UTC).isoformat(timespec="seconds")
    rows = {name: {**row, "measured_at": now} for name, row in report.rows.items()}
    results[report.name] = {
        **conditions,
        "versions": {**earlier.get("versions", {}), **_versions(lab)},
        "rows": {**earlier.get("rows", {}), **rows},
        "ratios": report.ratios,
        "notes": report.notes,
    }
    path.write_text(json.dumps(results, indent=1) + "\n")


def _hardware() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gigabytes": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _versions(lab: Lab) -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "java": output_of(java_command(), "--version").splitlines()[0],
        "kafka": KAFKA_VERSION,
        "postgres": lab.database.value("SHOW server_version"),
        **{package: version(package) for package in ("confluent-kafka", "pyarrow", "pyspark")},
        **lab.versions,
    }
