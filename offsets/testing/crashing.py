"""The crash test, for any handler."""

from __future__ import annotations

import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from offsets.batch import Handler
from offsets.launch import Stream
from offsets.testing import faults
from offsets.testing.forks import Fork

_STEP_NOT_PASSED = 77


def crash_at_every_step(make_stream: Callable[[], Stream], handler: Handler) -> list[str]:
    """Run the job in a new process for each step of the protocol, and SIGKILL it there; then let it catch up.

    The topic must hold unread records. Afterwards, assert that your output is right.
    Returns the steps at which it was killed: those of publishing need output to Kafka, files or Delta.
    """
    killed_at = []
    with tempfile.TemporaryDirectory(prefix="offsets-") as folder:
        for step in (*faults.ALL_STEPS, None):
            with Fork(partial(_run, make_stream, handler, step), Path(folder, f"{step}.log")) as job:
                code = job.wait()
            if step and code == -signal.SIGKILL:
                killed_at.append(step)
            elif step and code == 0:
                raise AssertionError(f"The job caught up without reaching the step {step!r}. Produce records first.")
            elif code not in (0, _STEP_NOT_PASSED):
                raise AssertionError(f"After crashes at {killed_at} the job failed:\n{job.output[-5000:]}")
    return killed_at


def _run(make_stream: Callable[[], Stream], handler: Handler, step: str | None, _: object) -> None:
    with ExitStack() as armed:
        if step:
            armed.enter_context(faults.at_step(step, faults.crash))
        if step and step not in faults.STEPS:
            # The batch must be left for the steps that follow.
            armed.enter_context(faults.at_step("moved", partial(os._exit, _STEP_NOT_PASSED)))
        make_stream().run(handler, until="caught_up")
