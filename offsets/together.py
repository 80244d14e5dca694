"""Several streams in one driver."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from offsets.batch import Handler
from offsets.errors import ConfigError
from offsets.gate.signals import Signals
from offsets.launch import Stream
from offsets.model import RunResult


def run_together(*pairs: tuple[Stream, Handler], until: Any = None) -> list[RunResult]:
    """Run each `(stream, handler)` on a thread of its own, behind one gate.

    A stop of one drains all. A failure of one drains the others and is then raised.
    """
    if not pairs or len({(stream._store.location, stream.job) for stream, _ in pairs}) < len(pairs):
        raise ConfigError("run_together takes one or more (stream, handler) pairs, each with a job of its own.")
    gates = [stream._gate for stream, _ in pairs]
    for gate in gates:
        gate.peers = gates
    if earlier := next((gate.reason for gate in gates if gate.reason), None):
        gates[0].close(earlier)
    failures: list[BaseException] = []

    def launch(stream: Stream, handler: Handler) -> RunResult:
        try:
            return stream._launch(handler, until, signals)
        except BaseException as error:
            failures.append(error)
            gates[0].close(f"the failure of job {stream.job}")
            raise

    with Signals(gates) as signals, ThreadPoolExecutor(len(pairs), "offsets-stream") as threads:
        outcomes = [threads.submit(launch, *pair) for pair in pairs]
    if failures:
        raise failures[0]
    return [outcome.result() for outcome in outcomes]
