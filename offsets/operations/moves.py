"""Changes of position by an operator: previewed first, and recorded when they are carried out."""

from __future__ import annotations

import getpass
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from offsets.errors import ConfigError
from offsets.generations import create_next_generation
from offsets.model import (
    REPLAY_SUFFIX,
    Change,
    Coordinates,
    Event,
    JobState,
    Origin,
    Positions,
    contains_record,
    listed,
    nest,
)
from offsets.stores import Lease, Store
from offsets.stores.contract import check_abandonment
from offsets.stores.queue import DeadLetterQueue
from offsets.stores.upgrade import upgrade_origin

_BATCHES_SEARCHED_FOR_OUTPUTS = 1000


def who() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):
        return socket.gethostname()


def signed(what: str, reason: str | None) -> str:
    return f"{what} by {who()}" + (f": {reason}" if reason else ".")


@dataclass
class Move:
    positions: Positions
    origin: Origin
    notes: list[str] = field(default_factory=list)
    # Where the log is another one, so that old and new offsets cannot be compared.
    replaced: frozenset[str] = frozenset()
    # See `Change.lost_from`.
    lost_from: Positions = field(default_factory=dict)


class Operation:
    """One change to a job that is not running."""

    def __init__(self, store: Store, job: str, force: bool = False, may_be_new: bool = False) -> None:
        self.store, self.job, self._force = store, job, force
        if not may_be_new:
            store.status(job)
        self._last_run = store.last_run_once_idle(job)
        self.state = store.find_state(job) or JobState(job, "")

    def claim(self) -> tuple[Lease, JobState]:
        """Fence whatever may still wake up. Only what is seen after that is certain."""
        lease = self.store.claim(self.job, None, self._last_run)
        lease.may_abandon_batch = self._force
        state = lease.load()
        return lease, replace(state, origin=upgrade_origin(self.store, state))

    def move(
        self, kind: str, what: str, plan: Callable[[JobState], Move], reason: str | None, execute: bool
    ) -> dict[str, Any]:
        check_abandonment(self.state, self._force)
        state, move = self.state, plan(self.state)
        if any(offset < state.positions.get(source, 0) for source, offset in move.positions.items()):
            self._fence_replay(execute)
        if execute:
            lease, state = self.claim()
            move = move if state == self.state else plan(state)
            # Spans matter only to existing dead letters.
            has_letters = self.store.dead_letter_span(self.job).size > 0
            origin = move.origin if has_letters else replace(move.origin, spans=())
            event = Event("relocation" if move.replaced else kind, signed(what, reason), move.positions)
            lease.apply(state, Change(origin, (event,), create_next_generation(state.generation), move.lost_from))
        return self._preview(state, move, execute)

    def _fence_replay(self, execute: bool) -> None:
        """A replay must not commit letters that it selected before a rewind superseded them."""
        with self.store.for_replay() as replays:
            if (state := replays.find_state(self.job + REPLAY_SUFFIX)) and state.is_replay:
                replay = Operation(replays, state.job)
                state = replay.claim()[1] if execute else replay.state
                check_abandonment(state, self._force, f"Rewinding job {self.job!r}")

    def _preview(self, state: JobState, move: Move, executed: bool) -> dict[str, Any]:
        rows, notes = [], list(move.notes)
        for at, after in sorted(move.positions.items()):
            before = state.positions.get(at)
            step = None if before is None or at.topic in move.replaced else after - before
            counts = {"repeated": step and max(0, -step), "skipped": step and max(0, step)}
            rows.append({**at._asdict(), "before": before, "after": after, **counts})
        totals = {name: sum(row[name] or 0 for row in rows) for name in ("repeated", "skipped")}
        outputs = self._outputs_holding(move.positions) if totals["repeated"] or move.replaced else []
        if outputs:
            notes.append(f"These already hold records that will be read again: {listed(outputs, 20)}.")
        if state.origin.checkpoint:
            notes.append(
                f"The checkpoint {state.origin.checkpoint} keeps offsets of its own. Unless they are these, start the "
                "job with a new checkpoint folder, whose state will be empty, and give its Kafka source "
                f"startingOffsets='{json.dumps(nest({**state.positions, **move.positions}))}'."
            )
        return {"job": self.job, "executed": executed, "partitions": rows, **totals, "outputs": outputs, "notes": notes}

    def _outputs_holding(self, positions: Positions) -> list[str]:
        with self.store.history(self.job, _BATCHES_SEARCHED_FOR_OUTPUTS) as past:
            repeated = (
                row
                for row in past.batches
                if any(each.end > positions.get(each.source, each.end) for each in row.ranges)
            )
            return sorted({output for row in repeated for output in row.outputs})

    def skip(self, record: Coordinates, reason: str | None, force: bool, execute: bool) -> None:
        """`force` allows a record of a publishing batch. The batch itself is still finished."""
        skip = self._find_letter(record) if self.state.is_replay else self._check_unread(record)
        lease, state = self.claim() if execute else (None, self.state)
        if state.pending and contains_record(state.pending.ranges, skip) and skip not in state.origin.skips:
            excluded = lease.get_excluded_records(state.pending) if lease else None
            if record not in (excluded or {}):
                check_abandonment(state, force, f"Skipping {record} and replaying its dead letter")
        if lease:
            origin = replace(state.origin, skips=tuple(sorted({*state.origin.skips, skip})))
            lease.apply(state, Change(origin, (Event("skip", signed(f"{record} was set aside", reason)),)))

    def _check_unread(self, record: Coordinates) -> Coordinates:
        position = self.state.positions.get(record.source)
        if self.state.origin.checkpoint:
            raise ConfigError("A Structured Streaming query reads for itself. Filter the record out in the query.")
        if position is None:
            raise ConfigError(f"Job {self.job!r} does not read {record.source}. Check the topic and the partition.")
        if record.offset < position:
            raise ConfigError(
                f"Job {self.job!r} has already passed {record}; it stands at {position}. Check the offset."
            )
        return record

    def _find_letter(self, record: Coordinates) -> Coordinates:
        """The coordinates, in the log of this replay, of the next letter of `record` that it will process."""
        owner = self.job.removesuffix(REPLAY_SUFFIX)
        with self.store.get_owner_store() as owner_store:
            queue = DeadLetterQueue(owner_store, owner)
            waiting = queue.span._replace(start=self.state.positions.get(queue.span.source, 0))
            for letter, status in queue.read_letters(waiting, self.state):
                if status == "live" and queue.get_frame_coordinates(letter) == record:
                    return Coordinates(*waiting.source, letter.number)
        raise ConfigError(
            f"No dead letter of {record} waits for a replay. `python -m offsets dead-letters` lists those of {owner!r}."
        )
