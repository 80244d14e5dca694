from __future__ import annotations

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec

from offsets.errors import ConfigError, StoreError
from offsets.kafka.credentials import redirect_settings
from offsets.kafka.journal import Journal
from offsets.kafka.settings import KafkaArgument, KafkaSettings
from offsets.model import REPLAY_SUFFIX, Board, DeadLetter, History, JobStatus, LedgerRow, Partition, Range, RunRecord
from offsets.stores.contract import Lease, Store, already_running, with_publishing_flag
from offsets.stores.group import records
from offsets.stores.group.lease import GroupLease
from offsets.stores.group.letters import read_letters
from offsets.stores.group.place import Place


class GroupStore(Store):
    """Keeps one job's positions in the consumer group `group`, committed with the batch's Kafka output.

    It uses the `kafka` settings of its stream. Only without a stream does it need its own.
    """

    def __init__(self, group: str, *, kafka: KafkaArgument | None = None) -> None:
        if not isinstance(group, str) or not group or not group.isprintable():
            raise ConfigError("A group store needs a group's name: GroupStore('orders') or kafka://HOST:PORT/orders.")
        self.group = group
        self._settings = KafkaSettings(kafka) if kafka else None
        self._own_settings = isinstance(kafka, Mapping)
        self._opened: Place | None = None

    @property
    def brokers(self) -> str:
        return self._settings.brokers if self._settings else ""

    @property
    def location(self) -> str:  # type: ignore[override]
        return f"kafka://{self.brokers}/{self.group}"

    def use_kafka(self, settings: KafkaSettings) -> None:
        if not self._own_settings:
            self._settings = redirect_settings(settings, self._settings.brokers) if self._settings else settings

    @property
    def _place(self) -> Place:
        if self._settings is None:
            raise ConfigError(f"Say where the group is: GroupStore({self.group!r}, kafka='HOST:PORT').")
        self._opened = self._opened or Place(self._settings, self.group)
        return self._opened

    def migrate(self) -> None:
        self._place.create()

    def check(self, create: bool = False) -> None:
        if create:
            self.migrate()
        elif not self._place.exists():
            raise StoreError(
                f"No job has used the group store {self.location}. Check the name, or run: offsets migrate"
            )

    def claim(self, job: str, driver: Mapping[str, Any] | None, after_run: int | None = None) -> Lease:
        # Looked at first as well, since creating the producer already fences whoever runs.
        self._refuse_unless_free(job, after_run, settled=False)
        lease = GroupLease(self._place, job)
        self._refuse_unless_free(job, after_run, settled=True)
        lease.claim(driver)
        return lease

    def _refuse_unless_free(self, job: str, after_run: int | None, settled: bool) -> None:
        self._place.group.refuse_members()
        stored = self._place.stored(settled)
        if stored and stored.state.job != job:
            raise ConfigError(
                f"The group {self.group} belongs to job {stored.state.job!r}. Give {job!r} another group."
            )
        if after_run not in (None, stored.run.number if stored and stored.run else 0):
            raise already_running(job)

    def post(self, job: str, **changes: Any) -> Board:
        return self._place.post(changes)

    def statuses(self, job: str | None = None) -> list[JobStatus]:
        place = self._place
        stored = place.latest() if place.exists() else None
        if stored is None or job not in (None, stored.state.job):
            return []
        board = place.board()
        state = with_publishing_flag(stored.state, place.read_marks() if stored.state.pending else (), board)
        status = JobStatus(state, stored.run and place.with_end(stored.run), board, records.now())
        if status.alive:
            return [status]
        # Kafka's own tool may have moved the group.
        positions = {**state.positions, **place.group.offsets(state.positions)}
        origin = state.origin.record_moves(state.positions, positions, {}, state.last_batch)
        return [replace(status, state=replace(state, positions=positions, origin=origin))]

    def recent_batches(self, job: str | None, count: int) -> dict[str, list[LedgerRow]]:
        stored = self._place.latest()
        return {stored.state.job: list(stored.recent[-count:])} if stored else {}

    @contextmanager
    def history(self, job: str, limit: int | None = None) -> Iterator[History[LedgerRow]]:
        place = self._place
        stored = place.latest()
        assert stored is not None
        state, source = stored.state, Partition(place.history_topic, 0)
        first, end = place.cluster.starts([source])[source], place.cluster.let_settle(source)
        # Each entry is followed by a transaction marker, and some were aborted.
        start = first if limit is None else max(first, end - 4 * limit)
        batches, events, runs = [], [], []
        with Journal(place.cluster, *source, start) as journal:
            for message in journal.messages(end):
                value = json.loads(message.value() or b"")
                if message.key() == b"batch" and value["number"] <= state.last_batch:
                    batches.append(msgspec.convert(value, LedgerRow))
                elif message.key() == b"event" and value["after_batch"] <= state.last_batch:
                    events.append(records.event_from_json(value))
                elif message.key() == b"run":
                    runs.append(place.with_end(msgspec.convert(value, RunRecord)))
        pruned = (batches[0].number - 1 if batches else state.last_batch) if start else 0
        if (plan := state.pending) and stored.planned_at and stored.run:
            batches.append(
                LedgerRow(plan.number, plan.generation, stored.run.number, plan.ranges, None, stored.planned_at, None)
            )
        yield History(batches[-(limit or 0) :], events, runs, state.positions, pruned)

    def dead_letter_span(self, job: str) -> Range:
        place = self._place
        source = Partition(place.dead_letter_topic, 0)
        return Range(*source, 0, place.cluster.let_settle(source) if place.exists(source.topic) else 0)

    def dead_letters(self, job: str, span: Range) -> Generator[DeadLetter, None, None]:
        return read_letters(self._place.cluster, span)

    def for_replay(self) -> Store:
        return self._open_sibling(self.group + REPLAY_SUFFIX)

    def get_owner_store(self) -> Store:
        return self._open_sibling(self.group.removesuffix(REPLAY_SUFFIX))

    def _open_sibling(self, group: str) -> Store:
        sibling = GroupStore(group)
        sibling._settings, sibling._own_settings = self._settings, True
        return sibling

    def close(self) -> None:
        if self._opened:
            self._opened.close()
        self._opened = None
