"""Listeners: observers that never fail or delay a batch."""

from offsets.monitor.alerts import Alerts
from offsets.monitor.listener import (
    BatchEvent,
    JobInfo,
    Listener,
    OutputEvent,
    RunStarted,
    RunStopped,
    SourceError,
    SourceRecovered,
)
from offsets.monitor.mirror import GroupMirror
from offsets.monitor.prometheus import Prometheus
from offsets.monitor.redis import RedisMetrics

__all__ = [
    "Alerts",
    "BatchEvent",
    "GroupMirror",
    "JobInfo",
    "Listener",
    "OutputEvent",
    "Prometheus",
    "RedisMetrics",
    "RunStarted",
    "RunStopped",
    "SourceError",
    "SourceRecovered",
]
