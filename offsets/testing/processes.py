"""Child processes that never outlive their parent."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from offsets.errors import OffsetsError

T = TypeVar("T")

# The pipe closes however the parent ends, SIGKILL included.
_KILL_GROUP_AT_END_OF_INPUT = 'read _; kill -s KILL -- "-$0" 2>/dev/null'


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = 120) -> T:
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise OffsetsError(f"Waited {timeout:g} s for {what}, in vain.")
        time.sleep(0.02)
    return value


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def name_of(process: psutil.Process) -> str:
    """Empty once it has ended: launch scripts run many short commands."""
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


def refuse_writes(pid: int) -> None:
    """As on a full disk, every write to a file now fails, in this process and those below it. Linux only."""
    top = psutil.Process(pid)
    for process in (top, *top.children(recursive=True)):
        # Only its own user may limit a process; root in a container may not.
        with suppress(psutil.NoSuchProcess):
            owner: Any = {"user": process.uids().real, "group": process.gids().real} if os.geteuid() == 0 else {}
            subprocess.run(["prlimit", f"--pid={process.pid}", "--fsize=0:"], capture_output=True, **owner)


class Reaper:
    """Kills the process group of `leader` when told to, or when this process ends."""

    def __init__(self, leader: int) -> None:
        command = ["sh", "-c", _KILL_GROUP_AT_END_OF_INPUT, str(leader)]
        self._shell = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def kill(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate()


class Child:
    """A command in a process group of its own, with its output in the file `log`."""

    def __init__(
        self, command: Sequence[object], log: Path, env: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
                **options,
            )
        self._reaper = Reaper(self.process.pid)

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def _last_words(self) -> str:
        """With the first error after them, since a server's shutdown messages can bury it."""
        error = re.search(r"(?m)^.*\b(ERROR|FATAL)\b.*\n?.*", output := self.output)
        return output[-3000:] + (f"\nIts first error was:\n{error[0]}" if error else "")

    def wait_for(self, condition: Callable[[], T | None], what: str, timeout: float = 120) -> T:
        """Like `wait_until`, but fails at once, with the child's last words, if it ends first."""

        def holds() -> T | None:
            ended = self.process.poll() is not None
            if not (value := condition()) and ended:
                raise OffsetsError(
                    f"Waited for {what}, but the process ended with code {self.process.returncode}:\n{self._last_words}"
                )
            return value

        return wait_until(holds, what, timeout)

    def wait_for_output(self, text: str, timeout: float = 120) -> None:
        self.wait_for(lambda: text in self.output, f"the output {text!r}", timeout)

    def wait(self, timeout: float = 120) -> int:
        return self.process.wait(timeout)

    def signal_group(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self) -> None:
        """SIGKILL the whole group and wait for it."""
        self._reaper.kill()
        self.process.wait()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
