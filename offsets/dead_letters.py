"""Keeps each record of a batch either in its outputs or among its dead letters, and stops a flood of the latter."""

from __future__ import annotations

import shlex
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from offsets.engines import Records
from offsets.errors import BatchError, ConfigError
from offsets.model import Coordinates, DeadLetter, listed
from offsets.sifting import Cause, OnRefusal, Reason

if TYPE_CHECKING:
    import pyarrow as pa

# One bad record in a quiet second is no flood, though it is all of its batch.
_FEWEST_FOR_A_FLOOD = 10
_RECORDS_REMEMBERED = 100
_RAW_FIELDS = {field.name for field in fields(DeadLetter)} - {"reason", "number", "batch", "at"}


class FloodGuard:
    """Judges each batch together with the last few records before it."""

    def __init__(self, share: float) -> None:
        if not isinstance(share, int | float) or not 0 <= share <= 1:
            raise ConfigError(f"max_dead_letters is a share of the records, from 0 to 1; not {share!r}.")
        self._share = share
        self._recent: deque[tuple[int, int]] = deque()

    def check(self, dead: int, records: int, reason: str) -> None:
        dead, records = (sum(each) for each in zip((dead, max(dead, records)), *self._recent, strict=True))
        if dead >= _FEWEST_FOR_A_FLOOD and dead > self._share * records:
            raise BatchError(
                f"At least {dead} of the last {records} records would be dead letters; the last {reason}. No position "
                f"moved. Correct the schema or the producer, or raise max_dead_letters from {self._share:g}."
            )

    def remember(self, dead: int, records: int) -> None:
        # A large batch counts for no more than the memory, or it would hide a flood of small ones.
        scale = min(1.0, _RECORDS_REMEMBERED / max(1, records, dead))
        if records or dead:
            self._recent.append((int(dead * scale), round(max(dead, records) * scale)))
        while sum(count for _, count in self._recent) > _RECORDS_REMEMBERED:
            self._recent.popleft()


@dataclass
class _Output:
    """One write of the handler."""

    # Of the record behind each row. None if the rows may come from any record.
    coordinates: pa.Table | None
    table: str | None
    # By the row's index.
    refusals: dict[int, tuple[Coordinates, Reason, Cause]] = field(default_factory=dict)

    def find_written(self, records: Collection[Coordinates]) -> list[Coordinates]:
        """Those of `records` that may be behind a row which was not refused."""
        from offsets.sinks.frames import find_records

        if self.coordinates is None or any(values.null_count for values in self.coordinates.columns):
            return list(records)
        unwritten = {index for index, (_, _, cause) in self.refusals.items() if cause is not Cause.DEFERRED_KEY}
        return [record for index, record in find_records(self.coordinates, records) if index not in unwritten]


@dataclass
class _Attempt:
    """What one call of the handler did."""

    outputs: list[_Output] = field(default_factory=list)
    # How many frames of the batch's records the handler asked for.
    frame_count: int = 0
    undecodable: dict[Coordinates, Reason] = field(default_factory=dict)
    set_aside: dict[Coordinates, Reason] = field(default_factory=dict)
    refused: set[Coordinates] = field(default_factory=set)
    # A rejected row of each record, with its index, for when the raw record cannot be found.
    rows: dict[Coordinates, tuple[pa.Table, int]] = field(default_factory=dict)
    nameless: list[DeadLetter] = field(default_factory=list)
    # The reason of a refusal whose record cannot be withheld from the handler.
    unnamed_refusal: Reason | None = None


class DeadLetters:
    """`published` holds the records that an earlier attempt left out of output that it may have published."""

    def __init__(
        self,
        job: str,
        records: Records,
        guard: FloodGuard,
        skipped: Collection[Coordinates] = (),
        published: Mapping[Coordinates, str] | None = None,
    ) -> None:
        self._job, self._records, self._guard = job, records, guard
        self._is_published = published is not None
        # Withheld from the handler.
        self._excluded = dict.fromkeys(skipped, Reason("was skipped by an operator"))
        self._excluded |= {record: Reason(summary) for record, summary in (published or {}).items()}
        self._rows: dict[Coordinates, tuple[pa.Table, int]] = {}
        self._attempt = _Attempt()
        self._new_records: set[Coordinates] = set()

    def begin_attempt(self) -> None:
        self._attempt = _Attempt()
        self._new_records.clear()
        if self._excluded:
            self._records.hide(list(self._excluded))

    def note_frame(self) -> None:
        self._attempt.frame_count += 1

    def note_output(self, rows: pa.Table | None, table: str | None = None) -> OnRefusal:
        """`rows` is None where they are unknown. The result takes those that the destination refuses."""
        from offsets.sinks.frames import select_coordinates

        output = _Output(None if rows is None else select_coordinates(rows), table)
        if rows is None or len(rows):
            self._attempt.outputs.append(output)
        return partial(self._add_refusal, output, rows)

    def add_record(self, record: Coordinates, reason: Reason) -> None:
        """One that does not decode."""
        _add_reason(self._attempt.undecodable, record, reason)
        self._count_record(record, reason.summary)

    def add_rows(self, rows: pa.Table, reason: str) -> None:
        from offsets.sinks.frames import select_coordinates

        coordinates = select_coordinates(rows)
        for index in range(len(rows)):
            if record := self._add_row(rows, coordinates, index, Reason(reason)):
                _add_reason(self._attempt.set_aside, record, Reason(reason))
            # The handler's reason may quote the record.
            self._count_record(record, "was set aside by the handler")

    def must_repeat(self, has_failed: bool = False) -> bool:
        """Whether a record that this attempt rejected may be in its outputs, or may have caused its failure."""
        attempt = self._attempt
        if attempt.refused:
            return True
        # A record that one frame could not decode may be in another.
        undecodable = attempt.undecodable if attempt.frame_count > 1 else {}
        exposed = {*attempt.set_aside, *undecodable} - self._excluded.keys()
        return bool(exposed) and (has_failed or any(output.find_written(exposed) for output in attempt.outputs))

    def exclude_rejected(self, has_failed: bool = False) -> bool:
        """End an attempt. True if it must be rolled back, and the handler called without the records it rejected."""
        attempt, known_count = self._attempt, len(self._excluded)
        must_repeat = self.must_repeat(has_failed)
        if not must_repeat and not has_failed and attempt.unnamed_refusal and len(attempt.outputs) > 1:
            from offsets.sinks.frames import describe_unnamed_refusal

            raise describe_unnamed_refusal(attempt.unnamed_refusal)
        for record, reason in (*attempt.undecodable.items(), *attempt.set_aside.items(), *self._confirm_refusals()):
            _add_reason(self._excluded, record, reason)
        self._rows |= attempt.rows
        self._new_records.clear()
        if new_records := list(self._excluded)[known_count:]:
            if self._is_published:
                raise self._describe_late_rejection(new_records)
            if has_failed:
                self._count_record(None, "was rejected")
        return must_repeat

    def has_refusals(self) -> bool:
        return bool(self._attempt.refused)

    def has_conflicts(self) -> bool:
        """Whether a row was refused for other rows, so that rejecting one of those could withdraw the refusal."""
        return any(
            cause is Cause.OTHER_ROWS for output in self._attempt.outputs for _, _, cause in output.refusals.values()
        )

    def get_excluded(self) -> dict[Coordinates, str]:
        return {record: reason.summary for record, reason in self._excluded.items()}

    def collect(self) -> list[DeadLetter]:
        found = self._records.raw(self._excluded) if self._excluded else []
        raw = {Coordinates(row["topic"], row["partition"], row["offset"]): row for row in found}
        for record in self._rows.keys() - raw.keys():
            raw[record] = {**record._asdict(), "value": _encode_row(*self._rows[record])}
        # An operator may have skipped an offset that holds no record.
        named = (
            _create_letter(reason, raw[record]) for record, reason in sorted(self._excluded.items()) if record in raw
        )
        return [*named, *self._attempt.nameless]

    def _add_refusal(self, output: _Output, rows: pa.Table, index: int, reason: Reason, cause: Cause) -> None:
        record = self._add_row(rows, output.coordinates, index, reason)
        if record is None or record in self._excluded:
            self._attempt.unnamed_refusal = reason
        else:
            output.refusals[index] = record, reason, cause
            self._attempt.refused.add(record)
        self._count_record(record, reason.summary)

    def _add_row(self, rows: pa.Table, coordinates: pa.Table | None, index: int, reason: Reason) -> Coordinates | None:
        from offsets.sinks.frames import get_record

        if record := get_record(coordinates, index):
            self._attempt.rows[record] = rows, index
        else:
            self._attempt.nameless.append(_create_letter(reason, {"value": _encode_row(rows, index)}))
        return record

    def _count_record(self, record: Coordinates | None, summary: str) -> None:
        if record and record not in self._excluded:
            self._new_records.add(record)
        count = len(self._excluded) + len(self._new_records) + len(self._attempt.nameless)
        self._guard.check(count, self._records.count, summary)

    def _confirm_refusals(self) -> list[tuple[Coordinates, Reason]]:
        """Those that batches of one record would have made too. The next attempt judges the others again.

        A row may have been refused for conflicting with the row of an earlier record that is itself rejected, and
        from there on a row may have missed its parent for that reason.
        """
        attempt = self._attempt
        if not attempt.refused:
            return []
        rejected = {*attempt.refused, *attempt.undecodable, *attempt.set_aside} - self._excluded.keys()
        doubtful: list[Coordinates] = []
        # By table, the first rejected record of the calls so far. Even a refused row may have set a version.
        first_in_table: dict[str | None, list[Coordinates]] = {}
        for output in attempt.outputs:
            conflicts = [record for record, _, cause in output.refusals.values() if cause is Cause.OTHER_ROWS]
            earlier = first_in_table.get(output.table, [])
            if output.table and (written := [*output.find_written(rejected), *earlier]):
                first_written = min(written)
                doubtful += [record for record in conflicts if record > first_written]
                earlier = [first_written]
            first_in_table[output.table] = sorted([*earlier, *(refusal[0] for refusal in output.refusals.values())])[:1]
        first_doubtful = min(doubtful, default=None)
        refusals = [refusal for output in attempt.outputs for refusal in output.refusals.values()]
        judged = [refusal for refusal in refusals if refusal[2] is not Cause.REFUSED_VERSION] or refusals
        confirmed = [
            (record, reason)
            for record, reason, cause in judged
            if cause is Cause.OWN_VALUES or first_doubtful is None or record < first_doubtful
        ]
        # Each attempt must exclude a record, even where the arrival order is not that of the coordinates.
        must_choose = not confirmed and rejected <= attempt.refused
        return sorted((record, reason) for record, reason, _ in judged)[:1] if must_choose else confirmed

    def _describe_late_rejection(self, records: list[Coordinates]) -> BatchError:
        return BatchError(
            f"The batch may already be in Kafka, files or Delta with {listed(records)}, which would now also become "
            "a dead letter. No position moved. Change the table or the handler to accept the record, as it did before. "
            "Or accept that a replay repeats it in those outputs: "
            f"python -m offsets skip {shlex.quote(self._job)} {records[0]} --force"
        )


def _add_reason(reasons: dict[Coordinates, Reason], record: Coordinates, reason: Reason) -> None:
    """A record is one dead letter, however many calls reject it."""
    known = reasons.setdefault(record, reason)
    if reason.summary not in known.summary:
        reasons[record] = Reason(*("; ".join(filter(None, pair)) for pair in zip(known, reason, strict=True)))


def _encode_row(rows: pa.Table, index: int) -> bytes:
    from offsets.arrays import format_times

    [row] = format_times(rows[index : index + 1]).to_pylist()
    return msgspec.json.encode(row, enc_hook=str)


def _create_letter(reason: Reason, raw: dict[str, Any]) -> DeadLetter:
    kept = {name: value for name, value in raw.items() if name in _RAW_FIELDS}
    kept["headers"] = raw.get("headers") and [(header["key"], header["value"]) for header in raw["headers"]]
    text = f"{reason.summary} ({reason.detail})" if reason.detail else reason.summary
    return DeadLetter(text.replace("\0", "\\0"), **kept)
