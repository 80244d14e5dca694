"""The record that a batch has begun to publish, and the encoding of the records that it excludes."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import msgspec

from offsets.model import Coordinates, Plan

# Reason, topic, partition, and the differences between ascending offsets.
_ExcludedGroup = tuple[str, str, int, list[int]]


class PublishingMark(NamedTuple):
    """Each lease writes only the mark with its own `token`, so a fenced run cannot overwrite a newer run's."""

    token: str
    run: int
    # `Plan.id`, which differs between two batches of the same number.
    batch_id: str


def find_mark(marks: Iterable[PublishingMark], plan: Plan | None) -> PublishingMark | None:
    """The mark of the newest run that began to publish `plan`."""
    matching = (mark for mark in marks if plan and mark.batch_id == plan.id)
    return max(matching, key=lambda mark: mark.run, default=None)


def encode_excluded(excluded: Mapping[Coordinates, str]) -> bytes:
    offsets: dict[tuple[str, str, int], list[int]] = defaultdict(list)
    for record, reason in excluded.items():
        offsets[reason, record.topic, record.partition].append(record.offset)
    groups = [
        (*group, [later - earlier for earlier, later in pairwise([0, *sorted(group_offsets)])])
        for group, group_offsets in offsets.items()
    ]
    return zlib.compress(msgspec.json.encode(groups))


def decode_excluded(encoded: bytes) -> dict[Coordinates, str]:
    groups = msgspec.json.decode(zlib.decompress(encoded), type=list[_ExcludedGroup])
    return {
        Coordinates(topic, partition, offset): reason
        for reason, topic, partition, differences in groups
        for offset in accumulate(differences)
    }
