from __future__ import annotations

from offsets.errors import ConfigError
from offsets.kafka.groups import Group
from offsets.model import Positions
from offsets.monitor.listener import BatchEvent, JobInfo, Listener, RunStarted


class GroupMirror(Listener):
    """Copies the positions to a consumer group after each batch, for lag tools. Nothing reads them back."""

    def __init__(self, group: str) -> None:
        if not isinstance(group, str) or not group:
            raise ConfigError("GroupMirror needs the name of a consumer group.")
        self.group = group
        self._target: Group | None = None

    def on_run_started(self, event: RunStarted) -> None:
        self._copy(event, event.positions)

    def on_batch_completed(self, event: BatchEvent) -> None:
        self._copy(event, event.positions)

    def _copy(self, event: JobInfo, positions: Positions) -> None:
        self._target = self._target or Group(event.kafka, self.group)
        if positions:
            self._target.commit(positions)
