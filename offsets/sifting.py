"""Finds the rows that a bulk operation refuses, at the cost of a few more bulk operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple


class Reason(NamedTuple):
    """Why a record is rejected. Only `detail` may quote the record, so only a dead letter may hold it."""

    summary: str
    detail: str = ""


class Cause(Enum):
    """What a table's refusal of a row depends on."""

    OWN_VALUES = auto()
    # A foreign key: the row would be refused with fewer other rows too.
    MISSING_PARENT = auto()
    # The same, but found once the row was written, where it may have caused conflicts.
    DEFERRED_KEY = auto()
    OTHER_ROWS = auto()
    # The row was judged as if an earlier refused row of its key had set the version.
    REFUSED_VERSION = auto()


# Takes the index of a refused row in its frame.
OnRefusal = Callable[[int, Reason, Cause], None]


class Refused(Exception):
    """Some row of the attempted span is at fault, and the attempt left no trace."""

    def __init__(self, summary: str, detail: str = "") -> None:
        super().__init__(summary)
        self.reason = Reason(summary, detail[:400])


def sift(attempt: Callable[[int, int], object], start: int, stop: int) -> Iterator[tuple[int, Reason]]:
    """Apply `attempt(start, stop)` to ever smaller spans, in order. Yields each refused row and why."""
    try:
        attempt(start, stop)
        return
    except Refused as refusal:
        reason = refusal.reason
    if stop - start <= 1:
        yield start, reason
    else:
        middle = (start + stop) // 2
        yield from sift(attempt, start, middle)
        yield from sift(attempt, middle, stop)
