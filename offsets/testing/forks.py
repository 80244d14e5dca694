"""Runs a function in a process of its own, forked from one that has done the slow imports already."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from offsets.testing.processes import Reaper, wait_until

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ("stream", "stores.sql.postgres", "stores.sql.sqlite", "sinks.postgres", "sinks.files", "testing")
_CONTEXT.set_forkserver_preload(["pandas", "deltalake", *(f"offsets.{name}" for name in _PRELOADED)])
# Starting one process polls all others, and of two threads that read one exit code at once, one gets 255.
_reading_exit_codes = threading.Lock()


def _main(work: bytes, log: Path, environment: dict[str, str], line: Connection) -> None:
    # A collection would touch, and so copy, every inherited page.
    gc.freeze()
    os.setsid()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    line.send("started")
    cloudpickle.loads(work)(line)


class Fork:
    """`work` gets the other end of `line`. Its process group never outlives this process."""

    def __init__(self, work: Callable[[Connection], object], log: Path) -> None:
        self.log = log
        log.touch()
        self.line, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_main, args=(cloudpickle.dumps(work), log, dict(os.environ), theirs))
        with _reading_exit_codes:
            self._process.start()
        theirs.close()
        self.line.recv()
        self.pid = self._process.pid or 0
        self._reaper = Reaper(self.pid)

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def code(self) -> int | None:
        """None while it runs."""
        with _reading_exit_codes:
            return self._process.exitcode

    def wait(self, timeout: float = 300) -> int:
        wait_until(lambda: self.code is not None, "the process to end", timeout)
        return self.code or 0

    def signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill(self) -> None:
        self._reaper.kill()
        self.wait()

    def __enter__(self) -> Fork:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.line.close()
