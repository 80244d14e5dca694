"""Data to stdout, messages to stderr. Control characters in users' text never reach the terminal."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import msgspec

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def plain(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    return "-" if value is None else _CONTROL.sub(lambda found: repr(found[0])[1:-1], str(value))


def say(message: str) -> None:
    print(*map(plain, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    print(json.dumps(data, default=msgspec.to_builtins), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), flush=True)


def print_jobs(jobs: Sequence[dict[str, Any]]) -> None:
    for index, job in enumerate(jobs):
        ending = f" ({job['run']['reason']})" if job["run"] and job["run"]["reason"] else ""
        lag = "unknown" if job["total_lag"] is None else job["total_lag"]
        summary = f"{job['job']}: {job['state']}{ending}, last batch {job['last_batch']}, total lag {lag}"
        summary += f" ({job['lag_seconds']:.0f} s)" if job["lag_seconds"] else ""
        summary += f", health {job['health']}" + ", paused" * (job["paused"] and job["state"] != "paused")
        print("\n" * bool(index) + plain(summary))
        columns = "topic", "partition", "offset", "log_start", "log_end", "lag"
        print_table(
            ("JOB", "TOPIC", "PARTITION", "CURRENT-OFFSET", "LOG-START-OFFSET", "LOG-END-OFFSET", "LAG"),
            ([job["job"], *(partition[name] for name in columns)] for partition in job["partitions"]),
        )
        for warning in filter(None, dict.fromkeys([job["cause"], *job["warnings"]])):
            say(f"Warning: {warning}")
