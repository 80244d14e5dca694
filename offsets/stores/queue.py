"""A job's dead letters with their status, as the listing and the replay both see them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Literal

from offsets.model import Coordinates, DeadLetter, JobState, Origin, Range, is_in_intervals
from offsets.stores.contract import Store
from offsets.stores.letters import is_superseded
from offsets.stores.upgrade import add_source_batch, upgrade_origin

Status = Literal["live", "replayed", "superseded"]


class DeadLetterQueue:
    """The letters that `job` had when the queue was created. `store` keeps the job itself, not its replay."""

    def __init__(self, store: Store, job: str) -> None:
        self._store, self._job = store, job
        self.span = store.dead_letter_span(job)
        # Until the job stores it, the upgrade scans every letter.
        self._upgraded_origin: Origin | None = None

    def read_letters(self, numbers: Range, replay_state: JobState | None) -> Iterator[tuple[DeadLetter, Status]]:
        """The status follows the job's state at the time of this call."""
        state = self._read_job_state()
        upgrade = state.origin.letter_upgrade
        assert upgrade is not None
        cursor = replay_state.positions.get(self.span.source, 0) if replay_state else 0
        omitted = replay_state.origin.omitted_letters if replay_state else ()
        with closing(self._store.dead_letters(self._job, numbers)) as letters:
            for letter in (add_source_batch(stored, upgrade) for stored in letters):
                if letter.number < cursor and not is_in_intervals(letter.number, omitted):
                    yield letter, "replayed"
                elif is_in_intervals(letter.number, upgrade.duplicates) or is_superseded(letter, state):
                    yield letter, "superseded"
                else:
                    yield letter, "live"

    def read_publishing_letters(self, numbers: Range, replay_state: JobState) -> list[DeadLetter]:
        """The letters that the replay had selected for `numbers`, whatever their status is now."""
        last_batch = self._read_job_state().last_batch
        return [
            # A letter without a source stands for its later duplicates too.
            replace(letter, source_batch=last_batch) if letter.source_batch is None else letter
            for letter in self._store.dead_letters(self._job, numbers)
            if not is_in_intervals(letter.number, replay_state.origin.omitted_letters)
        ]

    def get_frame_coordinates(self, letter: DeadLetter) -> Coordinates:
        """In a replay's frame, a letter that has no coordinates is identified by its number."""
        return letter.coordinates or Coordinates(*self.span.source, letter.number)

    def _read_job_state(self) -> JobState:
        state = self._store.find_state(self._job) or JobState(self._job, "")
        if state.origin.letter_upgrade is not None:
            return state
        self._upgraded_origin = self._upgraded_origin or upgrade_origin(self._store, state)
        return replace(state, origin=self._upgraded_origin)
