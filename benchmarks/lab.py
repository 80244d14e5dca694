"""The servers that all suites share, and the jobs that run against them."""

from __future__ import annotations

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

import offsets
from benchmarks.contenders import Contender
from benchmarks.database import SERVER_SETTINGS, Database, Filling
from benchmarks.topics import Topic
from benchmarks.usage import Usage
from benchmarks.workloads import Workload
from offsets.testing.kafka import LocalKafka
from offsets.testing.postgres import LocalPostgres
from offsets.testing.processes import Child

_POLL_SECONDS = 0.2
_LONGEST_RUN = 900


@dataclass
class Job:
    """One contender's work on one topic. A second launch resumes from what the first one saved."""

    name: str
    command: tuple[object, ...]
    directory: Path
    topic: Topic
    database: Database

    def launch(self) -> Child:
        return Child(self.command, self.directory / "output.log", cwd=self.directory)

    def wait_for_id(self, child: Child, first: int) -> None:
        """Wait for a row with this id or a later one. Only for small tables."""

        def arrived() -> bool:
            time.sleep(_POLL_SECONDS)
            return self.database.has_id_from(self.topic.workload.tables[0], first)

        child.wait_for(arrived, f"the row {first}")

    def wait_for_all(self, child: Child) -> Usage:
        usage = Usage(child.process.pid)
        tables = [Filling(self.database, table, self.topic.count) for table in self.topic.workload.tables]

        def arrived() -> bool:
            time.sleep(_POLL_SECONDS)
            usage.sample_memory()
            return all(table.is_full() for table in tables)

        child.wait_for(arrived, f"{self.topic.count:,} rows", _LONGEST_RUN)
        return usage


@dataclass
class Lab:
    kafka: LocalKafka
    database: Database
    directory: Path
    records: int
    repeats: int
    only: Collection[str]
    versions: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def chosen(self, *contenders: Contender) -> list[Contender]:
        """Those that the command line asks for, installed."""
        wanted = [contender for contender in contenders if not self.only or contender.name in self.only]
        self.versions.update({contender.name: contender.install().version for contender in wanted})
        return wanted

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A run that fails is reported and left out, so that it does not cost the others their results."""
        print(f"Running {what}", file=sys.stderr)
        try:
            yield
        except offsets.OffsetsError as error:
            self.failures.append(what)
            print(f"FAILED {what}: {error}", file=sys.stderr)

    @contextmanager
    def topic(self, workload: Workload, count: int) -> Iterator[Topic]:
        """An empty topic for `count` records."""
        name = f"topic-{next(self._numbers)}"
        self.kafka.create_topic(name, workload.partitions, {"max.message.bytes": "4000000"})
        try:
            yield Topic(self.kafka, self.database, name, workload, count)
        finally:
            self.kafka.admin.delete_topics([name])[name].result()

    def job(self, contender: Contender, topic: Topic, sink: str = "append") -> Job:
        """A new job, with empty tables."""
        name = f"job-{next(self._numbers)}"
        directory = self.directory / name
        directory.mkdir()
        description = {
            "name": name,
            "kafka": self.kafka.servers,
            "topic": topic.name,
            "url": self.database.url,
            "postgres": conninfo_to_dict(self.database.url),
            "tables": topic.workload.tables,
            "fields": topic.workload.kinds,
            "sink": sink,
            "copies": f"{name}-copies",
            "lake": str(directory / "lake"),
            "state": str(directory / "state"),
            "cores": len(os.sched_getaffinity(0)),
            "options": contender.options,
        }
        (directory / "job.json").write_text(json.dumps(description))
        self.database.reset(topic.workload, contender.extra_columns)
        # Pages that the last run left dirty would be written during this one.
        os.sync()
        command = *contender.install().command, directory / "job.json"
        return Job(name, command, directory, topic, self.database)


@contextmanager
def open_lab(records: int, repeats: int, only: Collection[str]) -> Iterator[Lab]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="offsets-bench-")))
        # Every job ends by SIGKILL, and so cannot remove its own temporary files.
        os.environ.update(SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_DIRS=str(directory))
        kafka = stack.enter_context(LocalKafka(directory / "kafka"))
        url = stack.enter_context(LocalPostgres(**SERVER_SETTINGS)).url()
        offsets.migrate(url)
        yield Lab(kafka, stack.enter_context(closing(Database(url))), directory, records, repeats, only)
