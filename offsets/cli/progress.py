"""The progress bar of `offsets run`."""

from __future__ import annotations

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from offsets.model import size_of
from offsets.monitor.listener import BatchEvent, Listener, RunStarted, RunStopped


class ProgressBar(Listener):
    def __init__(self) -> None:
        counts = TextColumn("{task.completed:,.0f} of {task.total:,.0f} offsets, {task.fields[rate]:,.0f}/s, time left")
        self._bar = Progress(
            BarColumn(), counts, TimeRemainingColumn(), console=Console(stderr=True), refresh_per_second=2
        )
        self._task = self._bar.add_task("", total=0, rate=0)

    def on_run_started(self, event: RunStarted) -> None:
        self._bar.start()

    def on_batch_completed(self, event: BatchEvent) -> None:
        size, done = size_of(event.ranges), self._bar.tasks[0].completed
        total = done + size + (event.lag or 0)
        self._bar.update(self._task, total=total, advance=size, rate=size / max(event.total_delay, 0.001))

    def on_run_stopped(self, event: RunStopped) -> None:
        self._bar.stop()
