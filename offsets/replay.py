"""Replays a job's dead letters. The replay is a job of its own, whose log is the list of dead letters."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from offsets.batch import Handler
from offsets.commit import process_batch
from offsets.engines import Engine
from offsets.errors import ConfigError
from offsets.generations import get_root_generation
from offsets.launch import Prepared, Stream
from offsets.model import REPLAY_SUFFIX, Change, Coordinates, DeadLetter, Event, JobState, Range, RunResult
from offsets.run import Run
from offsets.stores.queue import DeadLetterQueue

if TYPE_CHECKING:
    import pyarrow as pa

_LETTERS_PER_BATCH = 1000
_BYTES_PER_BATCH = 32 << 20


class KafkaStream(Stream):
    """A stream that reads Kafka, and so can have dead letters."""

    @abstractmethod
    def _open_engine(self) -> Engine: ...

    def replay_dead_letters(self, handler: Handler) -> RunResult:
        """Call `handler` with the live dead letters that no replay has processed yet, each exactly once.

        It is safe while the job runs elsewhere. What `handler` sets aside again waits for the next replay.
        """
        return _Replay(self).run(handler)


class _Replay(Stream):
    def __init__(self, of: KafkaStream) -> None:
        super().__init__(of.job, of._settings, of._store.for_replay(), drain_timeout=of._gate.drain_timeout)
        # The suffix may take the name past the length that `job_name` allows.
        self.job += REPLAY_SUFFIX
        self._of, self._open_engine = of.job, of._open_engine
        self._owner_store = self._store.get_owner_store()

    def _check_job_name(self, stored: JobState | None) -> None:
        if stored and not stored.is_replay:
            raise ConfigError(
                f"The replay of job {self._of!r} needs the name {self.job!r}, which an ordinary job has. "
                "Rename that job with `python -m offsets export`, `import` and `delete`."
            )

    @contextmanager
    def _prepare(self, state: JobState, handler: Handler, until: Any) -> Iterator[Prepared]:
        with self._owner_store, closing(self._open_engine()) as engine:

            def replay_letters(run: Run) -> str:
                run.lease.replayed_letters = {}
                run.retrying(partial(self._requeue_omitted_letters, run))
                # What the replay itself sets aside waits for the next one.
                queue = run.retrying(partial(DeadLetterQueue, self._owner_store, self._of))
                return run.loop(partial(self._step, run, engine, handler, queue))

            yield engine.spark, replay_letters

    def _requeue_omitted_letters(self, run: Run) -> None:
        """Append the letters that were superseded when a replay passed them and are live again."""
        if not (intervals := run.state.origin.omitted_letters):
            return
        queue = DeadLetterQueue(self._owner_store, self._of)
        cursor = run.state.positions[queue.span.source]
        passed = queue.span._replace(start=intervals[0][0], end=min(intervals[-1][1], cursor))
        page = _Page()
        for letter, status in queue.read_letters(passed, run.state):
            if status == "live":
                page.add_letter(letter)
            if page.is_full:
                _requeue_letters(run, page.letters)
                page = _Page()
        if page.letters:
            _requeue_letters(run, page.letters)

    def _step(self, run: Run, engine: Engine, handler: Handler, queue: DeadLetterQueue) -> str | None:
        if reason := run.pass_gate():
            return reason
        state, span = run.state, queue.span
        cursor = state.positions.get(span.source, span.start)
        if not state.pending and cursor >= span.end:
            return "caught_up"
        if span.source not in state.positions:
            # Derived from the job's, so that sinks recognise a replay that a restored store has forgotten.
            generation = get_root_generation(self._owner_store.status(self._of).state.generation)
            run.apply(Change(state.origin, (Event("start", "The replay started.", {span.source: cursor}),), generation))
        numbers = state.pending.ranges[0] if state.pending else span._replace(start=cursor)
        if state.is_publishing:
            letters = queue.read_publishing_letters(numbers, state)
        else:
            numbers, letters = self._select_letters(run, queue, numbers)
        records = [queue.get_frame_coordinates(letter) for letter in letters]
        run.lease.replayed_letters = dict(zip(records, letters, strict=True))
        with closing(engine.wrap((numbers,), _build_frame(records, letters))) as frame:
            plan = state.pending or run.state.next_plan((numbers,))
            process_batch(run, plan, frame, handler if letters else lambda batch: None)
        return None

    def _select_letters(self, run: Run, queue: DeadLetterQueue, numbers: Range) -> tuple[Range, list[DeadLetter]]:
        """The next batch's range and live letters. The others are stored as omitted, so a restart selects the same."""
        origin, page, records = run.state.origin, _Page(), set()
        omitted = [interval for interval in origin.omitted_letters if interval[0] < numbers.start]
        previous_was_omitted = False
        for letter, status in queue.read_letters(numbers, run.state):
            record = queue.get_frame_coordinates(letter)
            # After a topic was recreated, two live letters can have the same coordinates; one batch cannot.
            is_selected = status == "live" and record not in records
            if status == "live" and not run.state.pending and (page.is_full or not is_selected):
                numbers = numbers._replace(end=letter.number)
                break
            if is_selected:
                page.add_letter(letter)
                records.add(record)
            else:
                omitted.append((omitted.pop()[0] if previous_was_omitted else letter.number, letter.number + 1))
            previous_was_omitted = not is_selected
        skips = tuple(skip for skip in origin.skips if skip.offset >= numbers.start)
        if (changed := replace(origin, omitted_letters=tuple(omitted), skips=skips)) != origin:
            run.apply(Change(changed))
        return numbers, page.letters


class _Page:
    """As many letters as one transaction holds."""

    def __init__(self) -> None:
        self.letters: list[DeadLetter] = []
        self._byte_count = 0

    def add_letter(self, letter: DeadLetter) -> None:
        self.letters.append(letter)
        self._byte_count += len(letter.key or b"") + len(letter.value or b"")

    @property
    def is_full(self) -> bool:
        return len(self.letters) >= _LETTERS_PER_BATCH or self._byte_count > _BYTES_PER_BATCH


def _requeue_letters(run: Run, letters: Sequence[DeadLetter]) -> None:
    """In one transaction, append copies of `letters` and remove their numbers from `omitted_letters`."""
    numbers, omitted = [letter.number for letter in letters], []
    for start, end in run.state.origin.omitted_letters:
        removed = numbers[bisect_left(numbers, start) : bisect_left(numbers, end)]
        omitted += [(low + 1, high) for low, high in pairwise([start - 1, *removed, end]) if low + 1 < high]
    run.apply(Change(replace(run.state.origin, omitted_letters=tuple(omitted)), dead_letters=letters))


def _build_frame(records: Sequence[Coordinates], letters: Sequence[DeadLetter]) -> pa.Table:
    import pyarrow as pa

    from offsets.kafka.columns import HEADERS, RAW_RECORD

    rows = [vars(letter) | record._asdict() for record, letter in zip(records, letters, strict=True)]
    return pa.Table.from_pylist(rows, RAW_RECORD.append(HEADERS))
