from __future__ import annotations

import json

from offsets.gate.redis import redis_client
from offsets.monitor.listener import BatchEvent, Listener

_EXPIRY_SECONDS = 3600


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


class RedisMetrics(Listener):
    """Keeps the figures of the last batch as JSON under `StreamMonitor_{job}_{launch time in ms}`."""

    def __init__(self, url: str) -> None:
        self._client = redis_client(url)

    def on_batch_completed(self, event: BatchEvent) -> None:
        figures = {
            "schedulingDelay": _milliseconds(event.scheduling_delay),
            "numRecords": event.records,
            "batchTime": _milliseconds(event.batch_time.timestamp()),
            "outPutDuration": _milliseconds(sum(event.outputs.values())),
        }
        key = f"StreamMonitor_{event.job}_{_milliseconds(event.launched_at.timestamp())}"
        self._client.set(key, json.dumps(figures), ex=_EXPIRY_SECONDS)
