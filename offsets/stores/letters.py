"""Decides which dead letters are live. A record has at most one, and a rewind past the record supersedes it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from offsets.model import Coordinates, DeadLetter, JobState, LogSpan, Partition, Plan, Range, Ranges

MAX_OFFSET = 2**63


def is_superseded(letter: DeadLetter, state: JobState) -> bool:
    """Whether the job has read the source of `letter` again, or will from its current positions.

    The answer can change back to False, if the job is moved forward or the log loses the record first.
    """
    ranges = _get_source_ranges(letter)
    spans = [span for span in state.origin.spans if (letter.source_batch or 0) <= span.after_batch]
    return bool(ranges) and all(_is_reread(source_range, spans, state) for source_range in ranges)


def _is_reread(source_range: Range, spans: Iterable[LogSpan], state: JobState) -> bool:
    remaining = [(source_range.start, source_range.end)]
    for span in (span for span in spans if span.source == source_range.source):
        if span.kind == "lost":
            if any(end > span.start for _, end in remaining):
                return False
            continue
        span_end = span.end
        if span_end is None:
            # A job gets no further in a topic that it has stopped reading.
            is_subscribed = not state.origin.topics or span.topic in state.origin.topics
            span_end = MAX_OFFSET if is_subscribed else state.positions[span.source]
        parts = (
            part for start, end in remaining for part in ((start, min(end, span.start)), (max(start, span_end), end))
        )
        remaining = [(start, end) for start, end in parts if start < end]
    return not remaining


def _get_source_ranges(letter: DeadLetter) -> Ranges:
    if letter.source_ranges is not None:
        return letter.source_ranges
    record = letter.coordinates
    return (Range(*record, record.offset + 1),) if record else ()


def add_sources(
    letters: Sequence[DeadLetter], plan: Plan, replayed: Mapping[Coordinates, DeadLetter] | None
) -> list[DeadLetter]:
    """Fill in `source_batch` and `source_ranges`. In a replay they come from the `replayed` letters."""
    if replayed is None:
        batch_number, ranges = plan.number, plan.ranges
    else:
        batch_number = min((letter.source_batch or 0 for letter in replayed.values()), default=0)
        ranges = _merge_source_ranges(replayed.values())
    completed = []
    for letter in letters:
        if letter.coordinates is None:
            completed.append(replace(letter, source_batch=batch_number, source_ranges=ranges))
        elif replayed and (parent := replayed.get(letter.coordinates)):
            completed.append(
                replace(letter, source_batch=parent.source_batch, source_ranges=_get_source_ranges(parent))
            )
        else:
            completed.append(replace(letter, source_batch=batch_number))
    return completed


def _merge_source_ranges(letters: Iterable[DeadLetter]) -> Ranges:
    """One range for each partition, or none if the source of any letter is unknown."""
    merged: dict[Partition, Range] = {}
    for ranges in map(_get_source_ranges, letters):
        if not ranges:
            return ()
        for source_range in ranges:
            known = merged.get(source_range.source, source_range)
            merged[source_range.source] = source_range._replace(
                start=min(known.start, source_range.start), end=max(known.end, source_range.end)
            )
    return tuple(sorted(merged.values()))
