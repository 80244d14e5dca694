"""Judges a run from what the producers had acknowledged. It knows nothing of how the job works."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offsets.model import listed


class Snapshot(NamedTuple):
    """By partition: the positions, and the rows of a table as the same statement saw them."""

    positions: Mapping[int, int]
    rows: Mapping[int, int] | None = None
    # Positions may fall back only across a failover, which starts a new era.
    era: int = 0


def delivery_faults(landed: Sequence[int], committed: Collection[int], aborted: Collection[int]) -> Iterator[str]:
    counts = Counter(landed)
    findings = {
        "lost": [each for each in committed if each not in counts],
        "repeated": [each for each, count in counts.items() if count > 1],
        "aborted yet delivered": [each for each in counts if each in aborted],
        "never produced": [each for each in counts if each not in committed and each not in aborted],
    }
    return (f"{len(ids)} {what}: {listed(ids)}" for what, ids in findings.items() if ids)


def order_faults(landed: Sequence[int], partition_of: Mapping[int, int]) -> Iterator[str]:
    last: dict[int | None, int] = {}
    for each in landed:
        if each < last.get(partition := partition_of.get(each), each):
            yield f"out of order in partition {partition}: {each} after {last[partition]}"
            return
        last[partition] = each


def snapshot_faults(snapshots: Sequence[Snapshot], offsets: Mapping[int, Sequence[int]]) -> Iterator[str]:
    """`offsets` are those of the table's rows at the end, by partition."""
    for before, after in pairwise(snapshots):
        if before.era == after.era and any(after.positions.get(at, -1) < was for at, was in before.positions.items()):
            yield f"positions retreated from {before.positions} to {after.positions}"
    rising = {at: np.sort(each) for at, each in offsets.items()}
    for positions, rows, _ in snapshots:
        due = {at: int(np.searchsorted(rising.get(at, []), position)) for at, position in positions.items()}
        if rows is not None and Counter(due) != Counter(rows):
            yield f"rows and positions disagree: at {positions} the table had {rows}, not {due}"
