"""Detects the retries of offsets, which would otherwise hide an intermittent failure from a test."""

import logging
import re
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from offsets.testing.forks import Fork
from offsets.testing.processes import Child

# Logged by `Run.retrying` and by `patiently`.
RETRY_MESSAGE = re.compile(r"\b(?:Job|Call) .+ will try again\. .*")
_log = logging.getLogger("offsets.tests")


class RetryRecorder(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages += RETRY_MESSAGE.findall(record.getMessage())


def forward_retries(output):
    """Log in this process each retry in the `output` of another process."""
    for message in RETRY_MESSAGE.findall(output):
        _log.warning("%s", message)


def _forward_after(kill):
    def kill_and_forward(process):
        kill(process)
        forward_retries(process.output)

    return kill_and_forward


@contextmanager
def record_retries():
    """Yields a list that receives the retries of this process, and of each `Child` or `Fork` when it is closed."""
    recorder, logger = RetryRecorder(), logging.getLogger("offsets")
    with ExitStack() as stack:
        logger.addHandler(recorder)
        stack.callback(logger.removeHandler, recorder)
        for process_type in (Child, Fork):
            stack.enter_context(patch.object(process_type, "kill", _forward_after(process_type.kill)))
        yield recorder.messages
