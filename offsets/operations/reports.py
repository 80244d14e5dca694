"""Sets each job's positions beside the log, with one look at each cluster."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from heapq import nlargest
from typing import Any

from offsets.errors import OffsetsError
from offsets.kafka.ages import first_timestamps
from offsets.kafka.cluster import Cluster
from offsets.kafka.credentials import has_brokers, resolve_settings
from offsets.kafka.settings import KafkaSettings
from offsets.model import Coordinates, JobState, JobStatus, LedgerRow, Log, Origin, Partition
from offsets.operations.health import judge

_BROKER_TIMEOUT = 3
# The lag in seconds is that of the partitions with the most offsets waiting.
_PARTITIONS_SAMPLED = 8
_SHARE_OF_RETENTION = 0.75


class _Standing:
    """How one job stands against its log."""

    def __init__(self, state: JobState) -> None:
        self.state = state
        current = state.origin.topics if state.origin.cluster_id else {at.topic for at in state.positions}
        self.positions = {at: offset for at, offset in sorted(state.positions.items()) if at.topic in current}
        self.starts: dict[Partition, int] = {}
        self.ends: dict[Partition, int] = {}
        self.warnings: list[str] = []
        self.sampled: list[Coordinates] = []
        self.lag_seconds: float | None = None

    def lag(self, source: Partition) -> int | None:
        return max(0, self.ends[source] - self.positions[source]) if source in self.ends else None

    def compare(self, log: Log) -> None:
        origin = self.state.origin
        if origin.cluster_id not in (None, log.cluster_id):
            return self.warnings.append("These brokers belong to another cluster than the job's positions.")
        topics = {at.topic for at in self.positions}
        lost = {
            name
            for name in topics
            if name not in log.topic_ids or origin.topic_ids.get(name) not in (None, log.topic_ids[name])
        }
        self.warnings += [f"The topic {topic} was deleted or recreated. See `offsets reset`." for topic in sorted(lost)]
        kept = [at for at in self.positions if at in log.ends and at.topic not in lost]
        self.starts, self.ends = ({at: bounds[at] for at in kept} for bounds in (log.starts, log.ends))
        if expired := sum(max(0, self.starts[at] - self.positions[at]) for at in kept):
            self.warnings.append(f"Kafka has deleted {expired} offsets that the job has not read. See `offsets reset`.")
        behind = nlargest(_PARTITIONS_SAMPLED, filter(self.lag, kept), key=lambda at: self.lag(at) or 0)
        self.sampled = [Coordinates(*at, max(self.positions[at], self.starts[at])) for at in behind]
        return None

    def date(self, stamps: Mapping[Coordinates, int | None], retention: Mapping[str, Mapping[str, str]]) -> None:
        now = time.time()
        ages = {at: max(0.001, now - stamp / 1000) for at in self.sampled if (stamp := stamps.get(at)) and stamp > 0}
        only_markers = all(stamps.get(at, 0) is None for at in self.sampled)
        self.lag_seconds = round(max(ages.values()), 3) if ages else 0 if only_markers and self.ends else None
        for at, age in ages.items():
            limits = retention.get(at.topic)
            if not limits or "delete" not in limits["cleanup.policy"]:
                continue
            start, end = self.starts[at.source], self.ends[at.source]
            by_time = 0 <= int(limits["retention.ms"]) / 1000 * _SHARE_OF_RETENTION < age
            by_size = (
                int(limits["retention.bytes"]) >= 0
                and start > 0
                and end - at.offset > _SHARE_OF_RETENTION * (end - start)
            )
            if by_time or by_size:
                return self.warnings.append(
                    f"Retention is about to reach the job's position in {at.source}. Catch up, or raise the retention."
                )
        return None


def job_reports(
    statuses: Sequence[JobStatus],
    recent: Mapping[str, Sequence[LedgerRow]],
    kafka: Mapping[str, Any],
    store_origins: Sequence[Origin] = (),
) -> list[dict[str, Any]]:
    """`store_origins` are those of the store's jobs, including any that `statuses` leaves out."""
    origins = [*store_origins, *(status.state.origin for status in statuses)]
    standings = [_Standing(status.state) for status in statuses]
    named_brokers = KafkaSettings(kafka).brokers if has_brokers(kafka) else None
    by_brokers: dict[str, list[_Standing]] = defaultdict(list)
    for standing in standings:
        if brokers := named_brokers or standing.state.origin.brokers:
            by_brokers[brokers].append(standing)

    def look(brokers: str) -> None:
        try:
            _look(resolve_settings(kafka, brokers, origins), by_brokers[brokers])
        except OffsetsError as error:
            for standing in by_brokers[brokers]:
                standing.warnings.append(str(error))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(look, by_brokers))
    return [_report(*pair, recent.get(pair[0].state.job, ())) for pair in zip(statuses, standings, strict=True)]


def _look(settings: KafkaSettings, standings: list[_Standing]) -> None:
    cluster = Cluster(settings, _BROKER_TIMEOUT)
    log = cluster.observe({at.topic for standing in standings for at in standing.positions})
    for standing in standings:
        standing.compare(log)
    sampled = [at for standing in standings for at in standing.sampled]
    stamps = first_timestamps(settings, sampled)
    retention = cluster.topic_settings(
        {at.topic for at in sampled}, "cleanup.policy", "retention.ms", "retention.bytes"
    )
    for standing in standings:
        standing.date(stamps, retention)


def _report(status: JobStatus, standing: _Standing, recent: Sequence[LedgerRow]) -> dict[str, Any]:
    state, run = status.state, status.run
    partitions: list[dict[str, Any]] = [
        {
            "topic": at.topic,
            "partition": at.partition,
            "offset": offset,
            "log_start": standing.starts.get(at),
            "log_end": standing.ends.get(at),
            "lag": standing.lag(at),
        }
        for at, offset in standing.positions.items()
    ]
    lags = [each["lag"] for each in partitions]
    total = None if None in lags else sum(lags)
    health, cause = judge(status, recent, total, standing.lag_seconds, standing.warnings)
    return {
        "job": state.job,
        "state": status.phase,
        "paused": bool(status.board.paused),
        "health": health,
        "cause": cause,
        "brokers": state.origin.brokers,
        "last_batch": state.last_batch,
        "last_commit_at": recent[-1].completed_at if recent else None,
        "unfinished_batch": state.pending and state.pending.number,
        "run": run and {**vars(run), "reason": None if status.alive else run.reason},
        "total_lag": total,
        "lag_seconds": standing.lag_seconds,
        "recent_records": [row.records for row in recent],
        "warnings": standing.warnings,
        "partitions": partitions,
    }
