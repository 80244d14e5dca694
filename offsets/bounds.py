"""Where a job starts, and where a run ends."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime

from offsets.errors import ConfigError
from offsets.kafka.cluster import Cluster
from offsets.model import Log, NestedOffsets, Partition, Positions, flatten, listed

Bound = str | datetime | NestedOffsets


def checked_bound(argument: str, bound: Bound, words: tuple[str, ...]) -> str | datetime | Positions:
    if isinstance(bound, datetime):
        if bound.utcoffset() is None:
            raise ConfigError(f"{argument} is a datetime with no time zone. Give it one: tzinfo=datetime.timezone.utc.")
        return bound
    if isinstance(bound, str) and bound in words:
        return bound
    try:
        offsets = flatten(bound)  # type: ignore[arg-type]
        if offsets and all(type(offset) is int and offset >= 0 for offset in offsets.values()):
            return offsets
    except (AttributeError, TypeError, ValueError):
        pass
    raise ConfigError(
        f"{argument} must be {' or '.join(map(repr, words))}, a datetime with a time zone, or offsets of "
        f"zero or more such as {{'orders': {{0: 23}}}}; not {bound!r}."
    )


def _check_partitions(argument: str, offsets: Positions, log: Log) -> None:
    if unknown := sorted(offsets.keys() - log.ends.keys()):
        raise ConfigError(f"{argument} names {listed(unknown)}, but the job reads only {listed(sorted(log.ends))}.")


def resolve_start(start: str | datetime | Positions, cluster: Cluster, log: Log) -> dict[Partition, int]:
    if isinstance(start, datetime):
        return cluster.offsets_at(start, log)
    if isinstance(start, str):
        return dict(log.ends if start == "latest" else log.starts)
    _check_partitions("start", start, log)
    for source, end in cluster.ends(start, stable=False).items():
        if not log.starts[source] <= start[source] <= end:
            raise ConfigError(
                f"start puts {source} at {start[source]}, but its log runs from {log.starts[source]} to {end}. "
                "Choose an offset within it."
            )
    return {**log.starts, **start}


class Until:
    """How far a run may read."""

    def __init__(self, until: Bound | None) -> None:
        self._until = None if until is None else checked_bound("until", until, ("caught_up",))
        self.reason = "caught_up" if until == "caught_up" else "until"
        self._limits: Positions | None = None

    def at_launch(self, log: Log) -> None:
        if isinstance(self._until, Mapping):
            _check_partitions("until", self._until, log)
            self._limits = self._until
        elif self._until == "caught_up":
            self._limits = log.ends

    def ends(self, cluster: Cluster, log: Log, observed_at: datetime) -> Positions:
        """The offsets up to which `log` may be read now."""
        limits = self._limits
        if limits is None and isinstance(self._until, datetime):
            limits = cluster.offsets_at(self._until, log)
            if observed_at >= self._until:
                self._limits = limits
        if limits is None:
            return log.ends
        return {source: min(limits[source], end) for source, end in log.ends.items() if source in limits}

    def is_reached(self, positions: Positions, log: Log) -> bool:
        limits = self._limits
        return limits is not None and all(positions[at] >= limits[at] for at in limits if at in log.ends)
