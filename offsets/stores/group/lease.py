"""A run's writes to the group store. Each is one Kafka transaction, which a newer run's producer fences."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from confluent_kafka import Consumer

from offsets.errors import ConfigError, DataLossError, StoreError
from offsets.generations import create_next_generation
from offsets.kafka.clients import EXPLICIT_READS, create_client
from offsets.kafka.groups import as_commits
from offsets.kafka.producer import Transactor
from offsets.model import (
    Board,
    Change,
    DeadLetter,
    Event,
    JobState,
    LedgerRow,
    Outcome,
    Partition,
    Plan,
    Positions,
    RunRecord,
    ends_of,
    listed,
    new_token,
)
from offsets.stores.contract import NO_RECORDED_END, Lease, Transaction
from offsets.stores.group import records
from offsets.stores.group.letters import send_letter
from offsets.stores.group.place import Place
from offsets.stores.group.records import STATE_PARTITION, Stored
from offsets.stores.letters import add_sources
from offsets.stores.marks import PublishingMark

# Kafka expires each offset on its own, at the earliest a minute after its last commit.
RECOMMIT_SECONDS = 20
_RECENT_BATCHES = 10


class GroupLease(Lease):
    def __init__(self, place: Place, job: str) -> None:
        self._place, self.job, self._token = place, job, new_token()
        self.cluster_id = place.cluster.cluster_id()
        self._transactor = Transactor(place.cluster.settings, place.stem, place.state_topic)
        settings = {**EXPLICIT_READS, "group.id": place.group.name, "group.protocol": "classic"}
        consumer = create_client(Consumer, place.cluster.settings, settings)
        self._group_metadata = consumer.consumer_group_metadata()
        consumer.close()
        self._writing = threading.RLock()
        self._committed_at = time.monotonic()
        # False while the outcome of a write is unknown, and before the group has been compared with the state.
        self._in_step = False
        # Partitions whose offsets were changed from outside under a publishing batch. This lease does not commit
        # them, so that the first `load` after that batch finds the change.
        self._deferred_partitions: set[Partition] = set()

    def claim(self, driver: Mapping[str, Any] | None) -> None:
        stored = self._place.stored(settled=True) or Stored(JobState(self.job, new_token()), "")
        self.number, self._is_operator = (stored.run.number if stored.run else 0) + (driver is not None), driver is None
        run = (
            stored.run
            if driver is None
            else RunRecord(self.number, driver, records.now(), None, False, NO_RECORDED_END)
        )
        with self._transaction(replace(stored, token=self._token, run=run), commit_offsets=False):
            if driver is not None:
                self._transactor.send_json(self._place.history_topic, 0, "run", run)
        self._place.stored(settled=True)
        self._in_step = False

    def load(self) -> JobState:
        with self._writing:
            self._transactor.settle()
            stored = self._place.stored(settled=True)
            if stored is None or stored.token != self._token:
                raise self.fenced()
            self._stored = replace(stored, state=self._load_publishing_flag(stored.state, self._place.board()))
            self._follow_group(self._stored.state, self._place.group.offsets(stable=True))
            self._in_step = True
            return self._stored.state

    def _follow_group(self, state: JobState, committed: Positions) -> None:
        name, self._deferred_partitions = self._place.group.name, set()
        if not state.positions and not state.origin.cluster_id:
            if committed:
                self.apply(
                    state, Change(state.origin, (Event("start", f"Adopted the offsets of group {name}.", committed),))
                )
            return
        vanished = [at for at in self._readable(state) if at not in committed]
        # A partition that the job has not met yet is taken from the group too.
        moved = {at: offset for at, offset in committed.items() if state.positions.get(at) != offset}
        if state.pending and state.is_publishing and not self.may_abandon_batch:
            # A move to an offset inside the batch is carried out by finishing the batch.
            ends = ends_of(state.pending.ranges)
            inside = {at for at in moved.keys() & ends.keys() if state.positions[at] < moved[at] <= ends[at]}
            self._deferred_partitions = {*vanished, *moved} - inside
            return
        # A replay is idle for most of the time, so its offsets are expected to expire.
        if vanished and not self._is_operator and not state.is_replay:
            raise DataLossError(
                f"The offsets of group {name} for {listed(vanished)} have expired or were deleted. The job last "
                "stood where `python -m offsets show` says. To go on from there, run: "
                f"python -m offsets reset {self.job} --all-topics --to-current --execute"
            )
        if moved:
            event = Event("reset", f"Group {name} was reset from outside, in {listed(sorted(moved))}.", moved)
            self.apply(
                state,
                Change(
                    state.get_origin_without_stale_epochs(moved), (event,), create_next_generation(state.generation)
                ),
            )

    def _readable(self, state: JobState) -> Positions:
        """Kafka keeps no offsets for a topic that is gone or was replaced."""
        known = state.origin
        ids, partitions = self._place.cluster.describe(known.topics or {at.topic for at in state.positions})
        same = {topic for topic, topic_id in ids.items() if known.topic_ids.get(topic) in (None, topic_id)}
        return {at: state.positions[at] for at in partitions if at.topic in same and at in state.positions}

    def _write_change(self, state: JobState, change: Change) -> None:
        if change.origin.cluster_id not in (None, self.cluster_id):
            raise ConfigError(
                "A group store must be on the cluster that the job reads. Point both at the same brokers."
            )
        self._ensure_letter_topic(change.dead_letters)
        with self._transaction(replace(self._stored, state=state.changed(change))):
            self._send_letters(change.dead_letters, state.last_batch)
            self._record(change.events, state.last_batch)

    def plan(self, plan: Plan) -> None:
        planned = replace(self._stored, state=replace(self._stored.state, pending=plan), planned_at=records.now())
        with self._transaction(planned, commit_offsets=False):
            self._place.group.refuse_members()

    def begin(self, plan: Plan) -> Transaction:
        return _GroupTransaction(self, plan)

    def complete(self, plan: Plan, outcome: Outcome) -> None:
        stored, place = self._stored, self._place
        if stored.state.pending != plan or stored.planned_at is None:
            raise StoreError(
                f"Batch {plan.number} of job {self.job!r} is not the one that the store has planned. "
                "Run `python -m offsets verify` before restarting the job."
            )
        place.group.refuse_members()
        self._ensure_letter_topic(outcome.dead_letters)
        times = stored.planned_at, records.now()
        row = LedgerRow(
            plan.number,
            plan.generation,
            self.number,
            plan.ranges,
            outcome.records,
            *times,
            outcome.lag,
            outcome.outputs,
        )
        recent = (*stored.recent, replace(row, ranges=()))[-_RECENT_BATCHES:]
        with self._transaction(replace(stored, state=stored.state.completed(plan), recent=recent), finishing=True):
            if outcome.messages:
                outcome.messages.send(self._transactor)
            self._send_letters(add_sources(outcome.dead_letters, plan, self.replayed_letters), plan.number)
            self._transactor.send_json(place.history_topic, 0, "batch", row)
            self._record(outcome.events, plan.number)

    def _ensure_letter_topic(self, letters: Sequence[DeadLetter]) -> None:
        if letters:
            self._place.cluster.ensure_topic(self._place.dead_letter_topic, 1, records.DEAD_LETTER_SETTINGS)

    def _send_letters(self, letters: Sequence[DeadLetter], batch_number: int) -> None:
        sent_at = records.now()
        for letter in letters:
            stamped = replace(letter, batch=batch_number, at=sent_at)
            send_letter(self._transactor, self._place.dead_letter_topic, self.job, stamped)

    @contextmanager
    def lock_transactor(self) -> Iterator[Transactor]:
        with self._writing:
            yield self._transactor

    def check(self) -> None:
        if self._place.token() != self._token:
            raise self.fenced()

    def post(self, **changes: Any) -> Board:
        if time.monotonic() - self._committed_at > RECOMMIT_SECONDS and self._writing.acquire(blocking=False):
            try:
                if self._in_step:
                    with self._transaction(self._stored):
                        pass
            finally:
                self._writing.release()
        return self._place.post({"heartbeat_at": records.now(), **changes})

    def _read_marks(self) -> Collection[PublishingMark]:
        return self._place.read_marks()

    def _read_excluded(self, mark: PublishingMark) -> bytes | None:
        return self._place.read_excluded(mark.token)

    def _write_mark(self, mark: PublishingMark, excluded: bytes | None) -> None:
        self._place.write_mark(mark, excluded)

    def _delete_marks(self, tokens: Collection[str]) -> None:
        self._place.delete_marks(tokens)

    def _clear_legacy_mark(self) -> None:
        self._place.post({"publishing": None})

    def end(self, clean: bool, reason: str) -> None:
        # Nothing is committed from here on, so a reset made once the job has stopped stands.
        self._in_step = False
        self._place.post({f"end/{self.number}": {"clean": clean, "reason": reason, "ended_at": records.now()}})

    def _delete_job(self) -> None:
        place = self._place
        self.check()
        place.group.delete()
        own = [place.dead_letter_topic] * place.dead_letter_topic.startswith(f"{place.stem}.")
        place.cluster.delete_topics([place.state_topic, place.history_topic, *own])

    @contextmanager
    def _transaction(self, stored: Stored, commit_offsets: bool = True, finishing: bool = False) -> Iterator[None]:
        with self._writing:
            readable = self._readable(stored.state) if commit_offsets else {}
            offsets = {at: offset for at, offset in readable.items() if at not in self._deferred_partitions}
            was_in_step, self._in_step = self._in_step, False
            with self._transactor.transaction():
                yield
                (self._finish if finishing else self._send_state)(stored, offsets)
            self._stored, self._in_step = stored, was_in_step
            self._committed_at = time.monotonic() if commit_offsets else self._committed_at

    def _finish(self, stored: Stored, offsets: Positions) -> None:
        self._send_state(stored, offsets)
        self._transactor.flush()

    def _send_state(self, stored: Stored, offsets: Positions) -> None:
        self._transactor.send_json(self._place.state_topic, STATE_PARTITION, "job", stored.to_json())
        if offsets:
            self._transactor.producer.send_offsets_to_transaction(as_commits(offsets), self._group_metadata, 15)

    def _record(self, events: Sequence[Event], after_batch: int) -> None:
        for event in events:
            self._transactor.send_json(self._place.history_topic, 0, "event", records.event_to_json(event, after_batch))


class _GroupTransaction(Transaction):
    """Nothing is sent before the batch completes, so a slow handler cannot time the transaction out."""

    def __init__(self, lease: GroupLease, plan: Plan) -> None:
        self._lease, self._plan = lease, plan

    def complete(self, outcome: Outcome) -> None:
        self._lease.complete(self._plan, outcome)

    def explain(self, error: BaseException) -> BaseException:
        return error

    def close(self) -> None:
        pass
