"""Pure logic: what to read next, what has been lost, and whether a ledger adds up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from heapq import merge

from offsets.model import (
    Event,
    History,
    LedgerRow,
    Partition,
    Positions,
    Range,
    Ranges,
    Step,
    ends_of,
    size_of,
    starts_of,
)


def backlog(positions: Positions, ends: Positions) -> Ranges:
    return tuple(
        Range(*source, positions[source], end) for source, end in sorted(ends.items()) if positions[source] < end
    )


def capped(ranges: Ranges, cap: int | None) -> Ranges:
    """At most `cap` offsets, shared in proportion to the size of each range.

    If the cap allows, each range gets at least one, so that a quiet partition does not wait for a busy one.
    """
    if cap is None or size_of(ranges) <= cap:
        return ranges
    floor = 1 if cap >= len(ranges) else 0
    spare, total = cap - floor * len(ranges), size_of(ranges) - floor * len(ranges)
    shares = [divmod((each.size - floor) * spare, total) for each in ranges]
    left_over = spare - sum(share for share, _ in shares)
    rounded_up = set(sorted(range(len(ranges)), key=lambda index: -shares[index][1])[:left_over])
    sizes = [floor + share + (index in rounded_up) for index, (share, _) in enumerate(shares)]
    return tuple(each._replace(end=each.start + size) for each, size in zip(ranges, sizes, strict=True) if size)


def split_expired(ranges: Ranges, log_starts: Positions) -> tuple[Ranges, Ranges]:
    """The parts of `ranges` that can still be read, and those that cannot."""
    readable, expired = [], []
    for each in ranges:
        first = min(max(each.start, log_starts.get(each.source, each.end)), each.end)
        readable.append(each._replace(start=first))
        expired.append(each._replace(end=first))
    return tuple(each for each in readable if each.size), tuple(each for each in expired if each.size)


def rejoined(expired: Ranges, read: Ranges) -> Ranges:
    """Undo `split_expired`, after the readable part has perhaps been shortened."""
    starts, ends = starts_of((*read, *expired)), ends_of((*expired, *read))
    return backlog(starts, ends)


def history_order(entry: LedgerRow | Step | Event) -> tuple[int, int]:
    return (entry.after_batch, 1) if isinstance(entry, Event) else (entry.number, 0)


def in_order(past: History[LedgerRow | Step]) -> Iterable[LedgerRow | Step | Event]:
    batches: Iterable[LedgerRow | Step | Event] = past.batches
    return merge(batches, past.events, key=history_order)


def ledger_faults(past: History[LedgerRow | Step]) -> Iterator[str]:
    """Replay a job's history, and describe each place where it does not add up."""
    reached: dict[Partition, int] = {}
    last_number = pruned = past.pruned_through

    for entry in in_order(past):
        if isinstance(entry, Event):
            reached.update(entry.positions if entry.after_batch >= pruned else {})
            continue
        if entry.number != last_number + 1:
            yield f"batch {entry.number} follows batch {last_number}"
        last_number = entry.number
        for each in entry.ranges:
            source = each.source
            expected = reached.setdefault(source, each.start) if pruned else reached.get(source)
            if expected is None:
                yield f"batch {entry.number} reads {each}, where the job never started"
            elif each.start != expected:
                fault = "a gap" if each.start > expected else "an overlap"
                yield f"{fault}: batch {entry.number} reads {each}, but the job stood at {expected}"
            if entry.completed_at:
                reached[source] = each.end
    for source in sorted({*reached, *(() if pruned else past.positions)}):
        if reached.get(source) != past.positions.get(source):
            yield f"{source} stands at {past.positions.get(source)}, but the ledger ends at {reached.get(source)}"
