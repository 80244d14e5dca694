"""Migrates a job's dead letters from schema 0001 or format 1, which recorded neither rewinds nor sources."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from itertools import groupby

import msgspec

from offsets.model import (
    REPLAY_SUFFIX,
    DeadLetter,
    Event,
    History,
    Intervals,
    JobState,
    LedgerRow,
    LetterUpgrade,
    LogSpan,
    Origin,
    Partition,
    Positions,
    Step,
    ends_of,
    is_in_intervals,
)
from offsets.planning import in_order
from offsets.stores.contract import Store
from offsets.stores.letters import MAX_OFFSET

_MOVE_KINDS = ("reset", "import", "relocation", "data_loss")


def upgrade_origin(store: Store, state: JobState) -> Origin:
    """The origin of `state`, with `spans` and `letter_upgrade` derived from the job's history if it lacks them."""
    if state.origin.letter_upgrade is not None:
        return state.origin
    span = store.dead_letter_span(state.job)
    if state.is_replay or not span.size:
        return replace(state.origin, letter_upgrade=LetterUpgrade())
    with store.ledger(state.job) as past:
        spans = _rebuild_spans(past, state)
        moves = tuple(
            (event.at.timestamp(), event.after_batch) for event in past.events if event.at and event.kind in _MOVE_KINDS
        )
    replay_batches = _ReplayBatches(store, state.job)
    duplicates = _find_duplicates(store.dead_letters(state.job, span), replay_batches)
    return replace(state.origin, spans=spans, letter_upgrade=LetterUpgrade(state.last_batch, moves, duplicates))


def add_source_batch(letter: DeadLetter, upgrade: LetterUpgrade) -> DeadLetter:
    """`letter.batch` may be a replay's batch number, so the time of the letter gives a lower bound."""
    if letter.source_batch is not None:
        return letter
    stored_at = letter.at.timestamp() if letter.at else 0
    bounds = [letter.batch, *(after_batch + 1 for moved_at, after_batch in upgrade.moves if moved_at < stored_at)]
    return replace(letter, source_batch=min(max(bounds), upgrade.last_batch))


def _rebuild_spans(past: History[LedgerRow | Step], state: JobState) -> tuple[LogSpan, ...]:
    """Where the history does not tell that a record was read again, its letter stays live."""
    origin, positions = Origin(), dict[Partition, int]()
    for entry in in_order(past):
        if not isinstance(entry, Event):
            positions |= ends_of(entry.ranges) if entry.completed_at else {}
            continue
        if entry.kind == "data_loss" and not entry.positions:
            # Only its message says which offsets had expired.
            origin = replace(origin, spans=tuple(span for span in origin.spans if span.kind == "lost"))
        elif entry.kind in _MOVE_KINDS:
            lost_from: Positions = {"relocation": dict.fromkeys(entry.positions, 0), "data_loss": entry.positions}.get(
                entry.kind, {}
            )
            before = {source: positions.get(source, 0) for source in entry.positions}
            # With the ledger pruned, `before` is too low. By way of `MAX_OFFSET`, every move counts as a rewind.
            highest = dict.fromkeys(before, MAX_OFFSET)
            origin = origin.record_moves(before, highest, lost_from, entry.after_batch)
            origin = origin.record_moves(highest, entry.positions, {}, entry.after_batch)
        positions |= entry.positions
    # The status of a group store includes a reset from outside that is not in the history yet.
    return origin.record_moves(past.positions, {**past.positions, **state.positions}, {}, state.last_batch).spans


class _ReplayBatches:
    """The batches of a job's replay that have committed or are publishing."""

    def __init__(self, store: Store, job: str) -> None:
        self._rows: list[LedgerRow] = []
        self._omitted: Intervals = ()
        with store.for_replay() as replays:
            if (state := replays.find_state(job + REPLAY_SUFFIX)) and state.is_replay:
                self._omitted = state.origin.omitted_letters
                with replays.history(state.job) as past:
                    self._rows = [row for row in past.batches if row.completed_at or state.is_publishing]

    def was_replayed_after(self, number: int, stored_at: datetime | None) -> bool:
        index = bisect_right(self._rows, number, key=lambda row: row.ranges[0].end)
        if stored_at is None or index == len(self._rows) or is_in_intervals(number, self._omitted):
            return False
        return self._rows[index].ranges[0].start <= number and stored_at < self._rows[index].planned_at


def _find_duplicates(letters: Iterable[DeadLetter], replay_batches: _ReplayBatches) -> Intervals:
    """Of two letters of one record the later counts, unless the earlier was replayed while both existed.

    The content tells a duplicate from a record of a recreated topic.
    """
    number_by_digest: dict[bytes, int] = {}
    numbers, duplicates = [], set()
    for letter in letters:
        if letter.source_batch is not None:
            continue
        numbers.append(letter.number)
        if letter.coordinates is None:
            continue
        content = letter.coordinates, letter.timestamp, letter.key, letter.value
        digest = hashlib.sha256(msgspec.msgpack.encode(content)).digest()
        earlier = number_by_digest.setdefault(digest, letter.number)
        if replay_batches.was_replayed_after(earlier, letter.at) and earlier != letter.number:
            duplicates.add(letter.number)
        elif earlier != letter.number:
            duplicates.add(earlier)
            number_by_digest[digest] = letter.number
    runs = (list(run) for is_duplicate, run in groupby(numbers, duplicates.__contains__) if is_duplicate)
    return tuple((run[0], run[-1] + 1) for run in runs)
