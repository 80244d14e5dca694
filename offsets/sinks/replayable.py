"""Sinks outside the store's transaction. Each publishes a batch atomically with a marker, so a replay can tell."""

from __future__ import annotations

import hashlib
import re
from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa

from offsets.generations import get_root_generation
from offsets.sinks.markers import Commit, Marker, require_current_store
from offsets.stores import Lease


def safe_name(name: str) -> str:
    """For topics and files. Different names stay different."""
    safe = re.sub(r"[^A-Za-z0-9.-]", "-", name)[:100]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class Replayable(ABC):
    """One destination, for one generation of a job. It lives until the run ends or retries."""

    # Whether `prepare` leaves a transaction open, which times out unless `publish_once` follows soon.
    holds_transaction = False

    def __init__(self, name: str, lease: Lease, generation: str) -> None:
        self.name, self._lease = name, lease
        self._job_name, self._generation = safe_name(lease.job), generation
        self._writer = f"{self._job_name}-{generation}"
        # The prefix of `_writer` in every generation of this job.
        self._root_writer = f"{self._job_name}-{get_root_generation(generation)}"
        self._options: Any = None

    def set_options(self, options: Any) -> None:
        """Called for each batch, before any other method."""
        self._options = options

    @abstractmethod
    def read_markers(self) -> list[Marker]:
        """Markers of this job in any generation, including the latest."""

    def is_published(self, commit: Commit, markers: list[Marker]) -> bool:
        return commit.marker.key in (marker.key for marker in markers)

    @abstractmethod
    def prepare(self, commit: Commit, parts: list[pa.Table]) -> None:
        """Do all that stays invisible to readers, and raise for any row that the destination would refuse."""

    @abstractmethod
    def prepare_marker(self, commit: Commit, empty_frame: pa.Table) -> bool:
        """Like `prepare`, for a marker with no rows. False if the destination cannot hold one."""

    def is_alias_of(self, other: Replayable) -> bool:
        """Whether both sinks, once prepared, write to the same storage under different names."""
        return False

    @abstractmethod
    def _publish(self, commit: Commit) -> bool:
        """False if the destination has changed since `read_markers`."""

    def publish_once(self, commit: Commit) -> None:
        while True:
            markers = self.read_markers()
            require_current_store(commit, [(self.name, marker) for marker in markers], self._lease)
            if self.is_published(commit, markers) or self._publish(commit):
                return

    def close(self) -> None:  # noqa: B027
        """Discard what is prepared and release clients."""
