"""A stop request, and the deadline that it starts."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

log = logging.getLogger("offsets")

DEADLINE_EXIT_CODE = 3


class Gate:
    """Safe from any thread."""

    def __init__(self, drain_timeout: float) -> None:
        self.drain_timeout = drain_timeout
        self.reason: str | None = None
        self.failure: BaseException | None = None
        self.paused = False
        # A request to keep in the store, so that it stops the next run if this one crashes first.
        self.lasting_request: str | None = None
        # The gates of the streams that run together; they close as one.
        self.peers: Sequence[Gate] = ()
        self._changed = threading.Condition()

    def note(self, reason: str) -> None:
        """Let no more batches start. It takes no lock, so a signal handler may call it."""
        self.reason = self.reason or reason

    def close(self, reason: str, lasting: bool = False) -> None:
        """Also wake an idle job, and start the deadline."""
        for gate in (self, *self.peers):
            with gate._changed:
                gate.lasting_request = gate.lasting_request or (reason if lasting else None)
                gate.note(reason)
                gate._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Also keep the batch in flight from committing."""
        self.failure = self.failure or error
        self.close(type(error).__name__)

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    def set_paused(self, paused: bool) -> None:
        with self._changed:
            self.paused = paused
            self._changed.notify_all()

    def wait(self, seconds: float | None, while_paused: bool = False) -> None:
        """Returns early once the gate is closed, or `paused` differs from `while_paused`."""
        with self._changed:
            self._changed.wait_for(lambda: self.reason or self.paused != while_paused, seconds)

    @contextmanager
    def on_deadline(self, last_words: Callable[[str], None]) -> Iterator[None]:
        """End the process if the block is still running `drain_timeout` after the gate closed."""
        done = threading.Event()

        def watch() -> None:
            with self._changed:
                self._changed.wait_for(lambda: self.reason or done.is_set())
            if done.wait(self.drain_timeout):
                return
            reason = f"the batch did not finish within {self.drain_timeout:g} s of {self.reason}"
            # Logging and the store may be just what is stuck.
            farewell = threading.Thread(target=_say, args=(last_words, reason), daemon=True)
            farewell.start()
            farewell.join(2)
            os._exit(DEADLINE_EXIT_CODE)

        threading.Thread(target=watch, name="offsets-deadline", daemon=True).start()
        try:
            yield
        finally:
            with self._changed:
                done.set()
                self._changed.notify_all()


def _say(last_words: Callable[[str], None], reason: str) -> None:
    log.error("Ending the process: %s. The next run will complete it.", reason)
    last_words(reason)
