from __future__ import annotations

import time
from functools import partial
from typing import Any

from offsets.extras import require
from offsets.model import size_of
from offsets.monitor.listener import BatchEvent, Listener, OutputEvent, RunStarted, RunStopped, SourceError
from offsets.serving import Address, HttpHandler, Server

_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1200)


class Prometheus(Listener):
    """Serves `/metrics` from creation until `close`. Several streams may share one.

    Any `host` but loopback needs a `token`, which Prometheus then sends as a bearer token.
    """

    def __init__(self, port: int, *, host: str = "127.0.0.1", token: str | None = None) -> None:
        client = require("prometheus_client", "prometheus")
        registry = client.CollectorRegistry()

        def metric(kind: Any, name: str, meaning: str, *labels: str) -> Any:
            # Prometheus keeps the label "job" for the scrape target.
            return kind(f"offsets_{name}", meaning, ("stream", *labels), registry=registry)

        gauge, counter, histogram = client.Gauge, client.Counter, partial(client.Histogram, buckets=_BUCKETS)
        self._running = metric(gauge, "running", "1 while the run is alive.")
        self._lag = metric(gauge, "lag_offsets", "Offsets seen and not yet committed.")
        self._lag_seconds = metric(
            gauge, "lag_seconds", "Age of the oldest record in the last batch, while there is lag."
        )
        self._last_commit = metric(gauge, "last_commit_timestamp_seconds", "When the last batch committed.")
        self._records = metric(counter, "records", "Records in committed batches.")
        self._batches = metric(counter, "batches", "Committed batches.")
        self._failures = metric(counter, "batch_failures", "Batches that failed.")
        self._source_errors = metric(counter, "source_errors", "Failures to reach Kafka or the store.")
        self._losses = metric(counter, "data_losses", "Losses of data, skipped or fatal.")
        self._duration = metric(histogram, "batch_duration_seconds", "From the call of the handler to the commit.")
        self._delay = metric(histogram, "scheduling_delay_seconds", "From when a batch was due to the call.")
        self._outputs = metric(histogram, "output_duration_seconds", "Time in one sink call.", "output")
        self._oldest: dict[str, float | None] = {}

        class Handler(HttpHandler):
            def answer(self, method: str, path: str) -> None:
                self.send(200, "text/plain; version=0.0.4; charset=utf-8", client.generate_latest(registry))

        self._server = Server(Address(port, host, token), Handler)
        self.port = self._server.port

    def close(self) -> None:
        self._server.stop()

    def on_run_started(self, event: RunStarted) -> None:
        # A counter must exist at zero for its first increase to be seen.
        for each in (self._lag, self._records, self._batches, self._failures, self._source_errors, self._losses):
            each.labels(event.job)
        self._running.labels(event.job).set(1)
        self._lag_seconds.labels(event.job).set_function(partial(self._age, event.job))

    def on_batch_submitted(self, event: BatchEvent) -> None:
        self._lag.labels(event.job).set(size_of(event.ranges) + (event.lag or 0))
        self._oldest[event.job] = None if event.latency is None else time.time() - event.latency

    def on_batch_completed(self, event: BatchEvent) -> None:
        job = event.job
        self._lag.labels(job).set(event.lag or 0)
        if not event.lag:
            self._oldest[job] = None
        self._last_commit.labels(job).set(event.batch_time.timestamp() + event.total_delay)
        self._records.labels(job).inc(event.records)
        self._batches.labels(job).inc()
        self._duration.labels(job).observe(event.processing_delay)
        self._delay.labels(job).observe(event.scheduling_delay)

    def on_output_completed(self, event: OutputEvent) -> None:
        self._outputs.labels(event.job, event.output).observe(event.duration)

    def on_batch_failed(self, event: BatchEvent) -> None:
        self._failures.labels(event.job).inc()

    def on_source_error(self, event: SourceError) -> None:
        (self._losses if event.data_loss else self._source_errors).labels(event.job).inc()

    def on_run_stopped(self, event: RunStopped) -> None:
        self._running.labels(event.job).set(0)

    def _age(self, job: str) -> float:
        oldest = self._oldest.get(job)
        return time.time() - oldest if oldest else 0
