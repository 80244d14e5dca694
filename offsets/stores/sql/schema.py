"""The tables as they are after the last migration."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

REVISION = "0002"
VERSION_TABLE = "offsets_version"


class Moment(TypeDecorator[datetime]):
    """Always read in UTC. SQLite keeps no zone, and is given only UTC."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Any) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


metadata = MetaData()

jobs = Table(
    "offsets_jobs",
    metadata,
    Column("job", Text, primary_key=True),
    Column("generation", Text, nullable=False),
    Column("run", Integer, nullable=False),
    # Run numbers can repeat after a failover; tokens do not.
    Column("token", Text, nullable=False),
    Column("last_batch", BigInteger, nullable=False),
    Column("pruned_through", BigInteger, nullable=False),
    Column("origin", JSON, nullable=False),
)
positions = Table(
    "offsets_positions",
    metadata,
    Column("job", Text, primary_key=True),
    Column("topic", Text, primary_key=True),
    Column("partition", Integer, primary_key=True),
    Column("next_offset", BigInteger, nullable=False),
)
batches = Table(
    "offsets_batches",
    metadata,
    Column("job", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("generation", Text, nullable=False),
    Column("run", Integer, nullable=False),
    # [[topic, partition, start, end], ...]
    Column("ranges", JSON, nullable=False),
    Column("mark", Text),
    Column("records", BigInteger),
    Column("lag", BigInteger),
    Column("outputs", JSON),
    Column("planned_at", Moment, nullable=False),
    Column("completed_at", Moment),
)
runs = Table(
    "offsets_runs",
    metadata,
    Column("job", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("token", Text, nullable=False),
    Column("driver", JSON, nullable=False),
    Column("started_at", Moment, nullable=False),
    Column("ended_at", Moment),
    Column("clean", Boolean, nullable=False),
    Column("reason", Text),
)
events = Table(
    "offsets_events",
    metadata,
    Column("job", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("after_batch", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    Column("message", Text, nullable=False),
    # {topic: {partition: offset}}
    Column("positions", JSON, nullable=False),
    Column("at", Moment, nullable=False),
)
dead_letters = Table(
    "offsets_dead_letters",
    metadata,
    Column("job", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("batch", BigInteger, nullable=False),
    Column("reason", Text, nullable=False),
    Column("at", Moment, nullable=False),
    Column("topic", Text),
    Column("partition", Integer),
    Column("offset", BigInteger),
    Column("key", LargeBinary),
    Column("value", LargeBinary),
    Column("timestamp", BigInteger),
    Column("timestamp_type", Integer, key="timestampType"),
    # [[name, base64], ...]
    Column("headers", JSON),
    Column("source_batch", BigInteger),
    Column("source_ranges", JSON(none_as_null=True)),
)
# The versions of keys that an upsert with `latest_by` has deleted. `job` is the last writer, which prunes the row.
key_versions = Table(
    "offsets_key_versions",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("bucket", BigInteger, primary_key=True),
    Column("job", Text, nullable=False),
    Column("entries", LargeBinary, nullable=False),
    Column("at", Moment, nullable=False),
    Index("offsets_key_versions_job_at", "job", "at"),
)
# The last two tables are written outside job transactions. Under SQLite their rows are in a second file,
# which has a write lock of its own.
publishing_marks = Table(
    "offsets_publishing_marks",
    metadata,
    Column("job", Text, primary_key=True),
    Column("token", Text, primary_key=True),
    Column("run", Integer, nullable=False),
    Column("batch_id", Text, nullable=False),
    # See `encode_excluded`.
    Column("excluded", LargeBinary),
)
signals = Table(
    "offsets_signals",
    metadata,
    Column("job", Text, primary_key=True),
    Column("heartbeat_at", Moment),
    Column("phase", Text),
    Column("stop_request", Text),
    Column("paused", Boolean),
    Column("publishing", BigInteger),
    Column("alerted", Text),
)
