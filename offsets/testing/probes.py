"""One destination of each kind, with no unique key, and a plain reader for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset
from sqlalchemy import NullPool, create_engine

from offsets.batch import Batch
from offsets.collector import collector_paused
from offsets.extras import require
from offsets.kafka.cluster import Cluster
from offsets.kafka.journal import Journal
from offsets.kafka.settings import KafkaSettings

SQL_SINKS = ("append", "upsert", "stage")
OTHER_SINKS = ("produce", "files", "delta")
# For these, `read` gives the ids in the order in which they were written.
ORDERED_SINKS = ("append", "produce", "files")
SCHEMA = pa.schema([("id", pa.int64()), ("n", pa.int64()), ("value", pa.string())])


def record(number: int) -> bytes:
    return b'{"id":%d,"n":1,"value":"%d"}' % (number, number)


@dataclass(frozen=True)
class Probes:
    """`name` starts the name of each table, topic and folder."""

    name: str
    sinks: Sequence[str]
    servers: str
    database: str
    folder: Path

    def create(self) -> None:
        for sink in (each for each in self.sinks if each in SQL_SINKS):
            turn = "integer PRIMARY KEY" if self.database.startswith("sqlite") else "bigserial"
            self.sql(
                f"CREATE TABLE {self.place(sink)} "
                f"(turn {turn}, id bigint, n bigint, value text, _partition integer, _offset bigint)"
            )
            if sink == "upsert":
                self.sql(f"CREATE INDEX {self.name}_ids ON {self.place(sink)} (id)")
        if "produce" in self.sinks:
            Cluster(KafkaSettings(self.servers)).ensure_topic(self.place("produce"), 1, {})

    def place(self, sink: str) -> str:
        return str(self.folder / f"{self.name}_{sink}") if sink in ("files", "delta") else f"{self.name}_{sink}"

    def handle(self, batch: Batch) -> None:
        self.write(batch, batch.json(SCHEMA, on_error="dead_letter", tombstones="skip"))

    def write(self, batch: Batch, rows: Any) -> None:
        for sink in self.sinks:
            place, columns = self.place(sink), "id, n, _partition, _offset"
            match sink:
                case "append":
                    batch.append(rows, place)
                case "upsert":
                    # A repeat would show in the sum.
                    batch.upsert(rows, place, key="id", merge={"n": "sum"})
                case "stage":
                    staged = batch.stage(rows)
                    batch.connection.exec_driver_sql(f"INSERT INTO {place} ({columns}) SELECT {columns} FROM {staged}")
                case "produce":
                    batch.produce(rows, place)
                case "files":
                    batch.write_files(rows, place)
                case "delta":
                    batch.write_delta(rows, place)

    def read(self, sink: str) -> list[int]:
        """Each id as often as it was written."""
        place = self.place(sink)
        if sink in SQL_SINKS:
            return [number for number, n in self.sql(f"SELECT id, n FROM {place} ORDER BY turn") for _ in range(n)]
        if sink == "produce":
            with Journal(Cluster(KafkaSettings(self.servers)), place, 0) as topic:
                return [int(message.value() or b"") for message in topic.messages(topic.end(settled=True))]
        if not Path(place).exists():
            return []
        if sink == "delta":
            files = require("deltalake", "delta").DeltaTable(place).file_uris()
        else:
            files = sorted(pyarrow.dataset.dataset(place).files)
        return list(pyarrow.dataset.dataset(files, SCHEMA).to_table(["id"])["id"].to_pylist())

    @collector_paused()
    def sql(self, statement: str) -> list[Any]:
        engine = create_engine(self.database.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
        with engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return list(result.cursor.fetchall()) if result.returns_rows else []
