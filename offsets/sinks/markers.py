"""Commit markers, and the check that the store is not behind them."""

from __future__ import annotations

import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from offsets.errors import DataLossError
from offsets.model import Coordinates, Plan, Positions, ends_of, flatten, nest
from offsets.stores import Lease


class BatchKey(NamedTuple):
    """Sorts in the order of a job's batches."""

    generation: str
    number: int
    digest: str


@dataclass(frozen=True)
class Marker:
    """A batch that a destination holds. The destination may have kept only its key."""

    key: BatchKey
    # All of the job's positions after the batch.
    end_offsets: Positions
    # Of the records that were dead letters, and so are not in the output; and of the letters that a replay read.
    excluded_digest: str | None

    def encode_details(self) -> dict[str, Any]:
        """All but the key, for JSON."""
        return {"end_offsets": nest(self.end_offsets), "excluded_digest": self.excluded_digest}

    @classmethod
    def from_details(cls, key: BatchKey, details: Mapping[str, Any]) -> Marker:
        return cls(key, flatten(details.get("end_offsets", {})), details.get("excluded_digest"))


@dataclass(frozen=True)
class Commit:
    """The batch that is about to be published."""

    plan: Plan
    # All of the job's positions before the batch.
    start_offsets: Positions
    excluded: Iterable[Coordinates] = ()
    # Of a replay. Its range can hold other live letters after a restore.
    letter_numbers: Iterable[int] = ()
    # Whether the store had the batch as publishing, with its dead letters, when this attempt began.
    is_resumed: bool = False

    @cached_property
    def marker(self) -> Marker:
        plan = self.plan
        return Marker(
            BatchKey(plan.generation, plan.number, plan.digest),
            {**self.start_offsets, **ends_of(plan.ranges)},
            hashlib.sha256(json.dumps([*sorted(self.excluded), *sorted(self.letter_numbers)]).encode()).hexdigest()[
                :16
            ],
        )


def is_ahead_of_store(stored: Marker, commit: Commit) -> bool:
    """Whether `stored`, a marker of the same job, covers output that the store has no record of."""
    own = commit.marker
    if stored.key.generation != own.key.generation:
        # An earlier generation ended with a reset, which asks for any repeats.
        return stored.key.generation > own.key.generation
    if stored.key == own.key:
        # While the store has the batch as publishing, only a forced skip changes its dead letters.
        has_other_records = stored.excluded_digest not in (None, own.excluded_digest)
        return has_other_records and not commit.is_resumed
    return stored.key.number >= own.key.number or any(
        offset > commit.start_offsets.get(partition, offset) for partition, offset in stored.end_offsets.items()
    )


def require_current_store(commit: Commit, markers: Iterable[tuple[str, Marker]], lease: Lease) -> None:
    """Raise `DataLossError` if a destination is ahead of the store. Each marker comes with its destination."""
    ahead = [(name, marker) for name, marker in markers if is_ahead_of_store(marker, commit)]
    if not ahead:
        return
    # A destination is also ahead of a run that a newer one has fenced.
    lease.check()
    name, latest = max(ahead, key=lambda pair: pair[1].key)
    job = commit.plan.job
    offsets = json.dumps(nest(latest.end_offsets)) if latest.end_offsets else "not recorded; find them from its rows"
    raise DataLossError(
        f"{name} holds batch {latest.key.number} of job {job!r}, of which the store has no record: it has fallen "
        "back, as after a restore or a failover. Nothing was repeated. Tables and dead letters that fell back with "
        "the store lack the records in between. To continue after the published output and accept that, "
        "save its end offsets as offsets.json and run "
        f"`python -m offsets reset {shlex.quote(job)} --from-file offsets.json --force --execute`. "
        f"The end offsets are {offsets}"
    )
