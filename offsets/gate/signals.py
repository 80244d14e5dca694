"""Turns SIGTERM and SIGINT into stop requests, whether Python or Spark's JVM receives them."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from offsets.errors import OffsetsError
from offsets.gate.gate import Gate

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# The deadline thread gets the first go: it can say why.
_GRACE_SECONDS = 4


class Signals(ExitStack):
    """Use as a context manager. Only on the main thread does it take over any signal."""

    def __init__(self, gates: Sequence[Gate]) -> None:
        super().__init__()
        self._gates = gates
        self._owns_signals = threading.current_thread() is threading.main_thread()
        self._watching_jvm = threading.Lock()

    def __enter__(self) -> Signals:
        if self._owns_signals:
            for number in _SIGNALS:
                self.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
            self._start_watchdog()
        return self

    def watch_jvm(self, spark: Any) -> None:
        """Call once Spark has started. Under spark-submit only the JVM is signalled."""
        if threading.current_thread() is threading.main_thread():
            # A new SparkContext installs a handler that cancels all jobs.
            signal.signal(signal.SIGINT, self._note)
        if not self._watching_jvm.acquire(blocking=False):
            return
        jvm = spark._jvm
        arrivals = jvm.java.util.concurrent.LinkedBlockingQueue()
        # A handler made of JDK parts alone, so that nothing depends on py4j's callback server.
        interface = jvm.java.lang.Class.forName("sun.misc.SignalHandler")
        handler = jvm.java.beans.EventHandler.create(interface, arrivals, "add", "name")
        for number in _SIGNALS if self._owns_signals else ():
            which = jvm.sun.misc.Signal(number.name.removeprefix("SIG"))
            self.callback(_if_jvm_lives, jvm.sun.misc.Signal.handle, which, jvm.sun.misc.Signal.handle(which, handler))
        self.callback(_if_jvm_lives, arrivals.add, "")
        threading.Thread(target=self._relay_jvm, args=(arrivals,), name="offsets-jvm", daemon=True).start()

    def _note(self, number: int, _: object) -> None:
        for gate in self._gates:
            gate.note(signal.Signals(number).name)

    def _close(self, reason: str) -> None:
        for gate in self._gates:
            gate.close(reason)

    def _relay_jvm(self, arrivals: Any) -> None:
        try:
            while name := arrivals.take():
                self._close(f"SIG{name}")
        except Exception:
            lost = OffsetsError("Spark's JVM has died; its log says why. Start the job again to resume.")
            for gate in self._gates:
                gate.fail(lost)

    def _start_watchdog(self) -> None:
        """Python runs a signal handler only when the main thread is free, so a helper process listens too."""
        seconds = max(gate.drain_timeout for gate in self._gates) + _GRACE_SECONDS
        command = [sys.executable, "-IS", str(Path(__file__).with_name("watchdog.py")), str(seconds)]
        watchdog = self.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True)
        )
        assert watchdog.stdin is not None
        relay = threading.Thread(
            target=self._relay_python, args=(watchdog.stdout,), name="offsets-signals", daemon=True
        )
        relay.start()
        self.callback(relay.join)
        self.callback(watchdog.kill)
        os.set_blocking(watchdog.stdin.fileno(), False)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(watchdog.stdin.fileno(), warn_on_full_buffer=False))

    def _relay_python(self, numbers: Any) -> None:
        while number := numbers.read(1):
            self._close(signal.Signals(number[0]).name)


def _if_jvm_lives(call: Any, *arguments: object) -> None:
    with suppress(Exception):
        call(*arguments)
