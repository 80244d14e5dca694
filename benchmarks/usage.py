"""Memory and CPU time of a process and all its descendants."""

from __future__ import annotations

from contextlib import suppress

import psutil

# Reading PSS walks every page table, so it is read again only once RSS, which is free, has grown by this.
_GROWTH = 1.02


class Usage:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._rss_at_last_reading = 0
        self.peak_bytes = 0

    def sample_memory(self) -> None:
        # A process that ends halfway through costs one sample.
        with suppress(psutil.NoSuchProcess):
            tree = self._tree()
            rss = sum(process.memory_info().rss for process in tree)
            if rss > self._rss_at_last_reading * _GROWTH:
                pss = sum(process.memory_full_info().pss for process in tree)
                self.peak_bytes, self._rss_at_last_reading = max(self.peak_bytes, pss), rss

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._tree():
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def _tree(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]
