"""The group and the topics of one group store, and the clients that reach them."""

from __future__ import annotations

import threading
from collections.abc import Collection
from functools import cached_property
from typing import Any

import msgspec
from confluent_kafka import KafkaException

from offsets.kafka.clients import translate
from offsets.kafka.cluster import Cluster
from offsets.kafka.groups import Group
from offsets.kafka.journal import COMPACTED, Journal
from offsets.kafka.producer import Sender
from offsets.kafka.settings import KafkaSettings
from offsets.model import REPLAY_SUFFIX, Board, Partition, RunRecord
from offsets.stores.group import records
from offsets.stores.group.records import BOARD_PARTITION, STATE_PARTITION, Stored
from offsets.stores.marks import PublishingMark

# On the board, `mark/TOKEN` has a publishing mark, and `mark/TOKEN/INDEX` each chunk of its excluded records.
_MARK_PREFIX = "mark/"


class Place:
    """Safe from any thread."""

    def __init__(self, settings: KafkaSettings, group: str) -> None:
        self.cluster = Cluster(settings)
        self.group = Group(settings, group)
        self.stem = records.topic_stem(group)
        self.state_topic, self.history_topic = f"{self.stem}.state", f"{self.stem}.history"
        # A replay adds to the dead letters of the job that it replays.
        self.dead_letter_topic = f"{records.topic_stem(group.removesuffix(REPLAY_SUFFIX))}.dead-letters"
        self._state = Journal(self.cluster, self.state_topic, STATE_PARTITION)
        self._board = Journal(self.cluster, self.state_topic, BOARD_PARTITION)
        self._lock = threading.RLock()

    def exists(self, topic: str | None = None) -> bool:
        return bool(self.cluster.describe([topic or self.state_topic])[0])

    def create(self) -> None:
        self.cluster.ensure_topic(self.history_topic, 1, records.HISTORY_SETTINGS)
        self.cluster.ensure_topic(self.state_topic, 2, COMPACTED)

    def stored(self, settled: bool) -> Stored | None:
        with self._lock:
            value = self._state.read(settled).get("job")
        return value and Stored.from_json(value)

    def latest(self) -> Stored | None:
        """With every commit that has been confirmed, yet not held up by a killed run."""
        self.cluster.let_settle(Partition(self.state_topic, STATE_PARTITION))
        return self.stored(settled=False)

    def token(self) -> str | None:
        with self._lock:
            return (self._state.read(settled=False).get("job") or {}).get("token")

    def board(self) -> Board:
        with self._lock:
            return records.board_from_json(self._board.read(settled=False))

    def with_end(self, run: RunRecord) -> RunRecord:
        """A fenced run can still write to the board, so that is where runs tell how they ended."""
        with self._lock:
            ending = self._board.read(settled=False).get(f"end/{run.number}")
        return msgspec.convert({**vars(run), **ending}, RunRecord) if ending else run

    def read_marks(self) -> list[PublishingMark]:
        headers = (value for key, value in self._read_mark_entries().items() if key.count("/") == 1)
        return [PublishingMark(*header["mark"]) for header in headers]

    def read_excluded(self, token: str) -> bytes | None:
        entries, key = self._read_mark_entries(), f"{_MARK_PREFIX}{token}"
        chunk_count = entries[key]["chunk_count"] if key in entries else 0
        return b"".join(msgspec.convert(entries[f"{key}/{index}"], bytes) for index in range(chunk_count)) or None

    def write_mark(self, mark: PublishingMark, excluded: bytes | None) -> None:
        key, chunks = f"{_MARK_PREFIX}{mark.token}", records.split_into_chunks(excluded or b"")
        # The header follows acknowledged chunks, so it never refers to those of the run's previous batch.
        self._send_entries({f"{key}/{index}": chunk for index, chunk in enumerate(chunks)})
        self._send_entries({key: {"mark": mark, "chunk_count": len(chunks)}})

    def delete_marks(self, tokens: Collection[str]) -> None:
        # Sorting puts each header before its chunks.
        self._send_entries({key: None for key in sorted(self._read_mark_entries()) if key.split("/")[1] in tokens})

    def _read_mark_entries(self) -> dict[str, Any]:
        with self._lock:
            entries = self._board.read(settled=False).items()
            return {key: value for key, value in entries if key.startswith(_MARK_PREFIX) and value}

    def post(self, changes: dict[str, Any]) -> Board:
        with self._lock:
            self._send_entries(changes)
            return self.board()

    def _send_entries(self, changes: dict[str, Any]) -> None:
        with self._lock:
            try:
                for name, value in changes.items():
                    self._sender.send_json(self.state_topic, BOARD_PARTITION, name, value)
                self._sender.flush()
            except KafkaException as error:
                raise translate(error.args[0], self.cluster.settings, f"write {self.state_topic}") from None

    @cached_property
    def _sender(self) -> Sender:
        return Sender(self.cluster.settings, {"message.timeout.ms": 10_000, "max.in.flight": 1})

    def close(self) -> None:
        with self._lock:
            self._state.close()
            self._board.close()
