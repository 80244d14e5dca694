"""Reads Kafka offsets from a Structured Streaming checkpoint."""

from __future__ import annotations

import json
from collections.abc import Iterable

from offsets.errors import ConfigError
from offsets.filesystems import Location
from offsets.model import Partition, Positions, flatten, nest

# By the id of the source. Sources other than Kafka are left out.
SourceOffsets = dict[str, dict[Partition, int]]


def earliest(sources: Iterable[dict[Partition, int]]) -> dict[Partition, int]:
    """Where two sources read one partition, the one that is further behind."""
    merged: dict[Partition, int] = {}
    for offsets in sources:
        merged |= {at: min(offset, merged.get(at, offset)) for at, offset in offsets.items()}
    return merged


class Checkpoint:
    def __init__(self, location: Location, name: str) -> None:
        self._location, self.name = location, name

    def query_id(self) -> str:
        return str(json.loads(self._read("metadata"))["id"])

    def batches(self, log: str) -> list[int]:
        """The batch ids in "offsets" or "commits"."""
        return sorted(int(name) for name in self._location.names(log) if name.isascii() and name.isdigit())

    def is_committed(self, batch: int) -> bool:
        return self._location.exists(f"commits/{batch}")

    def has_state(self) -> bool:
        return self._location.exists("state")

    def ends(self, batch: int) -> SourceOffsets:
        path = f"offsets/{batch}"
        version, _, *lines = [*self._read(path).splitlines(), "", ""]
        lines = list(filter(None, lines))
        if version not in ("v1", "v2") or not lines:
            raise self._unreadable(path, "it is cut short" if version in ("", "v1", "v2") else "its version is unknown")
        named = (line.split(":", 1) for line in lines) if version == "v2" else enumerate(lines)
        return {str(source): found for source, line in named if (found := _kafka_offsets(line)) is not None}

    def starts(self, batch: int) -> SourceOffsets:
        """A source that had no offset in the batch before starts where it was first set."""
        before = self.ends(batch - 1) if batch else {}
        unread = set(self._location.names("sources")) - before.keys()
        return {source: found for source in unread if (found := self._initial(source)) is not None} | before

    def render_offsets(self, batch: int, ends: Positions) -> str:
        """The text of `offsets/{batch}` if it ended at `ends`, and read nothing from any other partition."""
        version, metadata, *lines = filter(None, self._read(f"offsets/{batch}").splitlines())
        starts, planned = self.starts(batch), self.ends(batch)
        for index, line in enumerate(lines):
            source = line.partition(":")[0] if version == "v2" else str(index)
            if source in planned:
                offsets = starts.get(source, {}) | {at: ends[at] for at in planned[source] if at in ends}
                lines[index] = (f"{source}:" if version == "v2" else "") + json.dumps(nest(offsets))
        return "\n".join([version, metadata, *lines])

    def _initial(self, source: str) -> dict[Partition, int] | None:
        if "0" not in self._location.names(f"sources/{source}"):
            return None
        return _kafka_offsets(self._read(f"sources/{source}/0").rpartition("\n")[2].lstrip("\0"))

    def _read(self, path: str) -> str:
        if not self._location.exists(path):
            raise self._unreadable(path, "it is missing")
        return self._location.read(path).decode(errors="replace")

    def _unreadable(self, path: str, why: str) -> ConfigError:
        return ConfigError(
            f"Cannot use {path} of the checkpoint {self.name}: {why}. Check the path, or restore the file."
        )


def _kafka_offsets(line: str) -> dict[Partition, int] | None:
    try:
        offsets = flatten(json.loads(line))
    except (ValueError, AttributeError, TypeError):
        return None
    return offsets if all(type(offset) is int and offset >= 0 for offset in offsets.values()) else None
