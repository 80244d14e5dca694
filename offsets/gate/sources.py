"""The protocol of a way to stop, and the threads that watch them."""

from __future__ import annotations

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from offsets.gate.gate import Gate
from offsets.model import RunRecord
from offsets.redaction import without_credentials

log = logging.getLogger("offsets")

POLL_SECONDS = 0.5
_SECONDS_FOR_FIRST_ANSWERS = 3
_SECONDS_TO_USE_UP = 5


@dataclass(frozen=True)
class Launch:
    job: str
    gate: Gate
    # None on the Arrow engine.
    spark: Any
    previous_run: RunRecord | None


class StopSource(ABC):
    """A way to be told to stop. `name` becomes the reason of the stop, so it must hold no secret."""

    name: str

    def open(self, launch: Launch) -> None:  # noqa: B027
        """Called at launch. It must not wait on the network; an error ends the launch."""

    @abstractmethod
    def requested(self) -> bool:
        """Asked twice a second, on a thread of its own. It may be slow, and an error counts as no."""

    def use_up(self) -> None:  # noqa: B027
        """Remove the request, if there is one. Called once the run has stopped cleanly."""

    def close(self) -> None:  # noqa: B027
        """Called last, however the run ended."""


class Watch(ExitStack):
    """Watches `sources` inside a `with` block. Leaving it without an error uses their requests up."""

    def __init__(self, sources: Sequence[StopSource], launch: Launch) -> None:
        super().__init__()
        self._sources, self._launch = sources, launch
        self._over, self._clean = threading.Event(), False
        self._threads: list[threading.Thread] = []
        # The names of the sources that were reachable at launch.
        self.answering: list[str] = []

    def start(self) -> None:
        self.push(self._finish)
        asked = []
        for source in self._sources:
            source.open(self._launch)
            asked.append(threading.Event())
            self._threads.append(threading.Thread(target=self._watch, args=(source, asked[-1]), daemon=True))
            self._threads[-1].start()
        # A request that is already waiting should stop the run before its first batch.
        deadline = time.monotonic() + _SECONDS_FOR_FIRST_ANSWERS
        for each in asked:
            each.wait(deadline - time.monotonic())

    def _finish(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._clean = error_type is None
        self._over.set()
        deadline = time.monotonic() + _SECONDS_TO_USE_UP
        for source, thread in zip(self._sources, self._threads, strict=False):
            thread.join(deadline - time.monotonic() if source.name in self.answering else 0.1)

    def _watch(self, source: StopSource, asked: threading.Event) -> None:
        requested = failing = False
        while not requested:
            try:
                requested, failing = source.requested(), False
                if source.name not in self.answering:
                    self.answering.append(source.name)
            except Exception as error:
                if not failing:
                    log.warning("Cannot check %s, so the job goes on: %s", source.name, without_credentials(error))
                failing = True
            if requested:
                log.warning("Job %s is stopping because of %s.", self._launch.job, source.name)
                self._launch.gate.close(source.name, lasting=True)
            asked.set()
            if self._over.wait(None if requested else POLL_SECONDS):
                break
        try:
            # The request may have been noticed by an earlier run, or by another stream.
            if self._clean and (requested or source.name in (self._launch.gate.reason or "")):
                source.use_up()
        except Exception as error:
            log.warning("Remove %s, or it will stop the next run: %s", source.name, without_credentials(error))
        finally:
            source.close()
