"""The job under test, in a process that can be held at any step."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

from offsets.batch import Handler
from offsets.engines.session import spark_session
from offsets.errors import FencedError, UnavailableError
from offsets.stream import DirectStream
from offsets.testing import faults

# A supervisor would start the job again, with no operator needed.
RESTART_CODE = 75
GO_ON = "go on"
_BATCH_BYTES = 1 << 20


def drive(arguments: Mapping[str, Any], spark: Mapping[str, str] | None, handler: Handler, line: Connection) -> None:
    """`line` brings the step to hold at. On reaching it the job answers, and waits for `GO_ON`."""
    armed: list[str] = []
    released = threading.Semaphore(0)

    def listen() -> None:
        with suppress(EOFError, OSError):
            while order := line.recv():
                released.release() if order == GO_ON else armed.append(order)

    def reached(step: str) -> None:
        if step in armed:
            armed.remove(step)
            line.send(step)
            released.acquire()

    threading.Thread(target=listen, daemon=True).start()
    with ExitStack() as hooks:
        for step in faults.ALL_STEPS:
            hooks.enter_context(faults.at_step(step, partial(reached, step), occurrence=None))
        # A backlog of a few thousand records is then read ahead, as a large one is by default.
        hooks.enter_context(patch(f"offsets.engines.{'spark' if spark else 'arrow'}.BATCH_BYTES", _BATCH_BYTES))
        try:
            DirectStream(**arguments, engine=spark_session("campaign", config=spark) if spark else "arrow").run(handler)
        except (FencedError, UnavailableError) as error:
            print(type(error).__name__, error, flush=True)
            sys.exit(RESTART_CODE)
