"""What the group store keeps in Kafka, and where. Every value is JSON."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from offsets.errors import StoreError
from offsets.model import Board, Event, JobState, LedgerRow, Origin, Plan, RunRecord, as_ranges, flatten, nest

FORMAT = 2
# In the state topic. The first is written only in transactions, so it is fenced; the second never is.
STATE_PARTITION, BOARD_PARTITION = 0, 1
HISTORY_SETTINGS = {
    "cleanup.policy": "delete",
    "retention.ms": str(7 * 24 * 3600 * 1000),
    "segment.ms": str(24 * 3600 * 1000),
}
DEAD_LETTER_SETTINGS = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "max.message.bytes": str(2 << 20),
}
# A larger payload is split, so that each message stays under Kafka's default limit of 1 MB even in base64.
CHUNK_BYTES = 512 << 10


def split_into_chunks(payload: bytes) -> list[bytes]:
    return [payload[start : start + CHUNK_BYTES] for start in range(0, len(payload), CHUNK_BYTES)]


def now() -> datetime:
    return datetime.now(UTC)


def topic_stem(group: str) -> str:
    # Kafka takes "." and "_" for the same character.
    safe = re.sub(r"[^A-Za-z0-9-]", "-", group)[:100]
    return f"offsets-{safe}" + ("" if safe == group else f"-{hashlib.sha256(group.encode()).hexdigest()[:8]}")


@dataclass(frozen=True)
class Stored:
    """The value of the key "job"."""

    state: JobState
    token: str
    run: RunRecord | None = None
    planned_at: datetime | None = None
    # Without their ranges.
    recent: tuple[LedgerRow, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "format": FORMAT,
            "state": {
                **{name: value for name, value in vars(self.state).items() if name != "is_publishing"},
                "positions": nest(self.state.positions),
                "pending": self.state.pending
                and {"ranges": self.state.pending.ranges, "mark": self.state.pending.mark},
            },
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Stored:
        if value["format"] > FORMAT:
            raise StoreError(
                f"The group store is in format {value['format']}, ahead of {FORMAT}. Upgrade kafka-offsets."
            )
        fields, pending = value["state"], value["state"]["pending"]
        plan = pending and Plan(
            fields["job"], fields["generation"], fields["last_batch"] + 1, as_ranges(pending["ranges"]), pending["mark"]
        )
        parsed = {
            "origin": Origin.from_json(fields["origin"]),
            "positions": flatten(fields["positions"]),
            "pending": plan,
        }
        return cls(
            JobState(**fields | parsed),
            value["token"],
            msgspec.convert(value["run"], RunRecord | None),
            msgspec.convert(value["planned_at"], datetime | None),
            msgspec.convert(value["recent"], tuple[LedgerRow, ...]),
        )


def event_to_json(event: Event, after_batch: int) -> dict[str, Any]:
    return {**vars(event), "positions": nest(event.positions), "after_batch": after_batch, "at": now()}


def event_from_json(value: dict[str, Any]) -> Event:
    at = msgspec.convert(value["at"], datetime)
    return Event(value["kind"], value["message"], flatten(value["positions"]), value["after_batch"], at)


def board_from_json(values: dict[str, Any]) -> Board:
    """Each field has a key of its own, so that a run and an operator never overwrite each other."""
    return msgspec.convert(values, Board)
