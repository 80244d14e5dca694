"""Messages about trouble: one when an incident begins, and one when it clears."""

from __future__ import annotations

import shlex
import threading
import time
from collections.abc import Sequence

from offsets.arguments import seconds
from offsets.errors import ConfigError, UnavailableError
from offsets.extras import require
from offsets.model import size_of
from offsets.monitor.listener import BatchEvent, JobInfo, Listener, OutputEvent, SourceError, SourceRecovered

_SECONDS_BETWEEN_TRIES = 30


class Channel:
    """Any of Apprise's URLs. They hold secrets, so no message repeats them."""

    def __init__(self, urls: str | Sequence[str]) -> None:
        self._apprise = require("apprise", "alerts").Apprise()
        if not urls or not self._apprise.add(urls if isinstance(urls, str) else list(urls)):
            raise ConfigError(
                "That is no Apprise URL. For e-mail: mailtos://user:password@host?from=a@x.org&to=b@x.org"
            )

    def send(self, job: str, host: str, batch: int | None, what: str, cause: str) -> None:
        body = f"Job: {job}\nHost: {host}\nBatch: {batch}\n\n{cause}\n\nNext: python -m offsets show {shlex.quote(job)}"
        if not self._apprise.notify(title=f"[offsets] {job} {what}", body=body, body_format="text"):
            raise UnavailableError("The alert could not be sent. Check the alert URL, and that its server is up.")


class Alerts(Listener):
    """Alerts on source errors, output failures, data loss, congestion and a missed latency target.

    `congestion` is the total delay, in intervals, above which a batch is too slow.
    `latency` is the most seconds that may pass between a record's timestamp and its commit.
    """

    def __init__(self, url: str | Sequence[str], *, congestion: float = 6, latency: float | None = None) -> None:
        self._channel, self._congestion = Channel(url), seconds("congestion", congestion)
        self._latency = None if latency is None else seconds("latency", latency)
        # One instance may serve several jobs, each on its own thread.
        self._lock = threading.Lock()
        self._open: set[tuple[str, str]] = set()
        self._next_try: dict[tuple[str, str], float] = {}
        self._backlogs: dict[str, int | None] = {}
        self._failed_outputs: dict[str, str] = {}

    def on_source_error(self, event: SourceError) -> None:
        step = (
            "The run has ended." if event.fatal else "The job goes on." if event.data_loss else "The job keeps trying."
        )
        self._set(event, event.number, "data loss" if event.data_loss else "source error", f"{event.error}\n{step}")

    def on_source_recovered(self, event: SourceRecovered) -> None:
        self._set(event, event.number, "source error", None)

    def on_output_completed(self, event: OutputEvent) -> None:
        if event.error:
            self._failed_outputs[event.job] = f"Writing {event.output} failed. "

    def on_batch_failed(self, event: BatchEvent) -> None:
        where = self._failed_outputs.pop(event.job, "")
        self._set(
            event, event.number, "output failure", f"{where}{event.error}\nFix the cause and start the job again."
        )

    def on_batch_completed(self, event: BatchEvent) -> None:
        self._failed_outputs.pop(event.job, None)
        for kind in ("source error", "output failure", "data loss"):
            self._set(event, event.number, kind, None)
        # With nothing to compare with, a job that still has a backlog is taken to be catching up.
        backlog, before = size_of(event.ranges) + (event.lag or 0), self._backlogs.get(event.job)
        catching_up = bool(event.lag) if before is None else backlog < before
        self._backlogs[event.job] = backlog if event.lag else None
        limit, advice = self._congestion * (event.interval or 1), "Speed the handler up, or give the job more cores."
        if event.total_delay <= limit:
            self._set(event, event.number, "congestion", None)
        elif not catching_up:
            self._set(
                event,
                event.number,
                "congestion",
                f"The batch took {event.total_delay:.1f} s; the limit is {limit:g} s.\n{advice}",
            )
        if self._latency is not None and event.latency is not None:
            late = f"A record waited {event.latency:.1f} s; the target is {self._latency:g} s.\n{advice}"
            self._set(event, event.number, "missed latency target", late if event.latency > self._latency else None)

    def _set(self, event: JobInfo, batch: int | None, kind: str, cause: str | None) -> None:
        """Open the incident if it has a `cause`, and otherwise clear it."""
        incident = event.job, kind
        with self._lock:
            if (incident in self._open) == bool(cause) or time.monotonic() < self._next_try.get(incident, 0):
                return
            self._next_try[incident] = time.monotonic() + _SECONDS_BETWEEN_TRIES
            what = f"has a problem: {kind}" if cause else f"has recovered: {kind}"
            self._channel.send(event.job, event.host, batch, what, cause or f"The {kind} has cleared.")
            del self._next_try[incident]
            self._open ^= {incident}
