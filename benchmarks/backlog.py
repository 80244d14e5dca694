"""One timed run: launch a contender on a full topic, and wait for the last row."""

from __future__ import annotations

import time
from dataclasses import dataclass

from benchmarks.contenders import Contender
from benchmarks.database import Commit
from benchmarks.lab import Lab
from benchmarks.report import Column, Row
from benchmarks.topics import Topic

RATE = Column("rows_per_second", "rows/s, launch to last row")
STEADY_RATE = Column("rows_per_second_after_first_write", "rows/s after first write")
MEMORY = Column("peak_megabytes", "peak MB")
# Parallel writers commit their shares of one write a moment apart.
_SAME_WRITE_SECONDS = 0.2


@dataclass(frozen=True)
class Drained:
    job: str
    topic: Topic
    launched_at: float
    commits: list[Commit]
    peak_bytes: int
    cpu_seconds: float

    def figures(self) -> Row:
        first, last = self.commits[0], self.commits[-1]
        seconds = last.at - self.launched_at
        return {
            "seconds": seconds,
            "first_row_seconds": first.at - self.launched_at,
            RATE.key: self.topic.count / seconds,
            STEADY_RATE.key: self._rate_after_first_write(),
            "megabytes_per_second": self.topic.size / 1e6 / seconds,
            MEMORY.key: self.peak_bytes / 1e6,
            "cpu_seconds": self.cpu_seconds,
        }

    def _rate_after_first_write(self) -> float | None:
        """None if the first write was the only one."""
        start = max(c.at for c in self.commits if c.at <= self.commits[0].at + _SAME_WRITE_SECONDS)
        rows = sum(c.rows for c in self.commits if c.at > start) / len(self.topic.workload.tables)
        return rows / (self.commits[-1].at - start) if rows else None


def drain(lab: Lab, contender: Contender, topic: Topic) -> Drained:
    job = lab.job(contender, topic)
    launched_at = time.time()
    with job.launch() as child:
        usage = job.wait_for_all(child)
        cpu_seconds = usage.cpu_seconds()
    topic.check_delivered()
    commits = lab.database.commits(topic.workload.tables)
    return Drained(job.name, topic, launched_at, commits, usage.peak_bytes, cpu_seconds)
