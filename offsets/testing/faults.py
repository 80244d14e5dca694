"""Makes a fault happen at an exact step of the protocol, in this process."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from offsets.launch import Stream
from offsets.testing.processes import wait_until

# Step -> whether it comes after the call, and the methods that mark it.
_STEPS: dict[str, tuple[Any, ...]] = {
    "claimed": (False, "offsets.run:Run.carry_out"),
    "read": (False, "offsets.run:Run.start_batch"),
    "planned": (True, "offsets.run:Run.start_batch"),
    "handled": (True, "offsets.batch:Batch._handle"),
    "publishing": (True, "offsets.stores.contract:Lease.mark_publishing"),
    "publish_unconfirmed": (
        False,
        "offsets.sinks.topic:TopicSink._send_marker",
        "offsets.sinks.files:FileSink._publish",
        "offsets.sinks.delta:DeltaSink._commit",
    ),
    "published": (True, "offsets.sinks.replayable:Replayable.publish_once"),
    "moved": (True, "offsets.stores.sql.lease:SqlLease._finish", "offsets.stores.group.lease:GroupLease._finish"),
    "committed": (False, "offsets.run:Run.batch_completed"),
}
# Only a batch with output to Kafka, files or Delta passes the three steps of publishing.
ALL_STEPS = tuple(_STEPS)
STEPS = tuple(step for step in _STEPS if not step.startswith("publish"))


@contextmanager
def at_step(step: str, fault: Callable[[], object], occurrence: int | None = 1) -> Iterator[None]:
    """Call `fault` the `occurrence`-th time that a stream reaches `step`; with None, each time."""
    after, *methods = _STEPS[step]
    reached = count(1)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options) if after else None
            if occurrence in (next(reached), None):
                fault()
            return result if after else original(*arguments, **options)

        return wrapper

    with ExitStack() as patches:
        for method in methods:
            owner, _, name = method.rpartition(".")
            patches.enter_context(patch.object(resolve_name(owner), name, wrap(resolve_name(method))))
        yield


def crash() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def freeze() -> None:
    """Until another process sends SIGCONT."""
    os.kill(os.getpid(), signal.SIGSTOP)


def hold_until_stopped(stream: Stream) -> None:
    """For a handler: keeps its batch in flight until a stop is asked for."""
    wait_until(lambda: stream._gate.reason, "a stop request", timeout=600)
