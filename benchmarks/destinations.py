"""Where the sink benchmarks write: how far each has filled, as a committed reader sees it, and what it holds."""

from __future__ import annotations

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet
from deltalake import DeltaTable

from benchmarks.lab import Job, Lab
from offsets import OffsetsError
from offsets.kafka.cluster import Cluster
from offsets.kafka.reader import RangeReader
from offsets.kafka.settings import KafkaSettings
from offsets.planning import backlog


class Destination(ExitStack):
    def __init__(self, lab: Lab, job: Job) -> None:
        super().__init__()
        self.lab, self.job, self.count = lab, job, job.topic.count

    def progress(self) -> float:
        """From 0 to 1."""
        raise NotImplementedError

    def totals(self) -> tuple[int, int]:
        """The number of orders and the sum of their cents."""
        raise NotImplementedError

    def check(self) -> None:
        query = f"SELECT count(*), sum(cents) FROM ({self.job.topic.workload.rows(self.count)}) AS orders"
        if (found := self.totals()) != (expected := self.lab.database.rows(query)[0]):
            raise OffsetsError(f"The destination holds the totals {found}, but {expected} were produced.")


class Totals(Destination):
    """Sums for 100,000 users, so nearly every batch updates most rows."""

    def __init__(self, lab: Lab, job: Job) -> None:
        super().__init__(lab, job)
        lab.database.connection.execute(
            'DROP TABLE IF EXISTS totals; CREATE TABLE totals ("user" int8 PRIMARY KEY, orders int8, cents int8)'
        )
        self._snapshot, self._share = "", 0.0

    def progress(self) -> float:
        if (snapshot := self.lab.database.value("SELECT pg_current_snapshot()::text")) != self._snapshot:
            self._snapshot, self._share = snapshot, self.totals()[0] / self.count
        return self._share

    def totals(self) -> tuple[int, int]:
        [(orders, cents)] = self.lab.database.rows("SELECT sum(orders), sum(cents) FROM totals")
        return int(orders or 0), int(cents or 0)


class Copies(Destination):
    def __init__(self, lab: Lab, job: Job) -> None:
        super().__init__(lab, job)
        self._cluster, self._topic = Cluster(KafkaSettings(lab.kafka.servers)), f"{job.name}-copies"
        lab.kafka.create_topic(self._topic, job.topic.workload.partitions)
        self.callback(self._cluster.delete_topics, [self._topic])
        self._log = self._cluster.observe([self._topic])

    def progress(self) -> float:
        # Markers add a few offsets; `check` would show a count that they had brought to 1 too soon.
        return sum(self._cluster.ends(self._log.ends).values()) / self.count

    def totals(self) -> tuple[int, int]:
        reader = RangeReader(self._cluster.settings, False, 1 << 30, most_ahead=0, sidecar=False)
        self.callback(reader.close)
        values = reader.read(backlog(self._log.starts, self._cluster.ends(self._log.ends)), False)[1]["value"]
        cents = pc.extract_regex(values.cast("string"), r'"cents": ?(?P<cents>\d+)').flatten()[0]
        return len(values), pc.sum(cents.cast("int64")).as_py()


class Files(Destination):
    def __init__(self, lab: Lab, job: Job) -> None:
        super().__init__(lab, job)
        self.folder = job.directory / "lake"
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._rows: dict[str, int] = {}

    def files(self) -> list[str]:
        if not (log := self.folder / "_spark_metadata").exists():
            # Spark creates its log before any file.
            return [str(each) for each in self.folder.glob("part-*.parquet")]
        lines = (line for each in log.glob("[0-9]*") for line in each.read_text().splitlines()[1:])
        return list({json.loads(line)["path"].removeprefix("file://") for line in lines})

    def progress(self) -> float:
        for file in set(self.files()) - self._rows.keys():
            self._rows[file] = pyarrow.parquet.read_metadata(file).num_rows
        return sum(self._rows.values()) / self.count

    def totals(self) -> tuple[int, int]:
        cents = pyarrow.dataset.dataset(self.files()).to_table(["cents"])["cents"]
        return len(cents), pc.sum(cents).as_py()


class Delta(Files):
    _commits = 0

    def files(self) -> list[str]:
        commits = len(list(Path(self.folder, "_delta_log").glob("*.json")))
        if commits != self._commits:
            self._commits, self._files = commits, DeltaTable(self.folder).file_uris()
        return self._files if commits else []


DESTINATIONS = {"upsert": Totals, "kafka": Copies, "files": Files, "delta": Delta}
