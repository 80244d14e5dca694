"""Matches the batches of a Structured Streaming query with the job's ledger."""

from __future__ import annotations

import json
import shlex
from dataclasses import replace

from offsets.checkpoint import Checkpoint, earliest
from offsets.errors import ConfigError, DataLossError, OffsetsError
from offsets.generations import create_next_generation
from offsets.kafka.cluster import Cluster
from offsets.kafka.settings import KafkaSettings
from offsets.model import Change, Event, JobState, Plan, digest_of, ends_of, listed, nest
from offsets.planning import backlog
from offsets.source import Source


class BatchBoundaryError(OffsetsError):
    """Spark has planned other end offsets than those of the publishing batch that must be finished first."""

    def __init__(self, job: str, batch_id: int, offsets_text: str) -> None:
        super().__init__(
            f"Spark's batch {batch_id} cannot be given the ranges of the job's unfinished batch, which may already "
            "be in Kafka, files or Delta. Run the query with its former sources once to complete that batch; or "
            "accept that output may repeat, and abandon it: "
            f"python -m offsets reset {shlex.quote(job)} --all-topics --to-current --force --execute"
        )
        self.batch_id, self.offsets_text = batch_id, offsets_text


class QueryFollower:
    def __init__(self, checkpoint: Checkpoint, settings: KafkaSettings) -> None:
        self.checkpoint, self._cluster = checkpoint, Cluster(settings)

    def check_at_launch(self, state: JobState) -> None:
        if state.origin.topics:
            self._reconcile_origin(state, state.origin.topics)

    def _reconcile_origin(self, state: JobState, topics: tuple[str, ...]) -> Change:
        """Spark would read a recreated or truncated topic, or another cluster, from its old offsets."""
        source = Source(self._cluster, topics, "earliest", skip_losses=None)
        log = source.observe(state)
        change = source.reconcile(state, log)
        if state.is_publishing:
            source.split_publishing_batch(state, log)
        return change or Change(state.origin)

    def plan(self, state: JobState, batch_id: int) -> tuple[Plan | None, Change | None]:
        """The plan for Spark's batch, or None if it is already committed; and what to store before it."""
        ends = earliest(self.checkpoint.ends(batch_id).values())
        # Spark reads a new partition from its earliest offset, which it does not record.
        starts = dict.fromkeys(ends, 0) | earliest(self.checkpoint.starts(batch_id).values())
        if lowered := [at for at in ends if ends[at] < starts[at]]:
            raise DataLossError(f"Spark's offsets for {listed(lowered)} went back: the log was truncated or recreated.")
        ranges = backlog(starts, ends)
        query = self.checkpoint.query_id()
        mark = f"{query}/{batch_id}/{digest_of(ranges)}"
        if mark == state.last_mark:
            return None, None

        last_query, last_id, *_ = (state.last_mark or "/0").split("/")
        moved = [at for at in ends if state.positions.get(at, starts[at]) != starts[at]]
        if moved or (query == last_query and batch_id <= int(last_id)):
            raise self._mismatch(state, batch_id, listed(f"{at} at {starts[at]}" for at in moved or ends))

        new = {at: starts[at] for at in ends if at not in state.positions}
        kind = "new_partitions" if state.positions else "start"
        events = [Event(kind, f"The query reads {listed(sorted(new))}.", new)] if new else []
        if last_query not in ("", query):
            events.append(Event("new_checkpoint", f"Going on from the stored positions with {self.checkpoint.name}."))
        plan = replace(state.next_plan(ranges), mark=mark)
        generation = pending_mark = None
        if state.pending and state.is_publishing:
            # The sinks know the batch by its id, which depends on the ranges and not on the mark.
            if plan.id != state.pending.id:
                raise BatchBoundaryError(
                    state.job, batch_id, self.checkpoint.render_offsets(batch_id, ends_of(state.pending.ranges))
                )
            pending_mark = None if mark == state.pending.mark else mark
        elif state.pending not in (None, plan):
            generation = create_next_generation(state.generation)
        reconciled = self._reconcile_origin(state, tuple(sorted({at.topic for at in ends})))
        origin = replace(reconciled.origin, checkpoint=self.checkpoint.name)
        change = Change(origin, tuple(events), generation, reconciled.lost_from, pending_mark)
        return plan, None if change == Change(state.origin) else change

    def _mismatch(self, state: JobState, batch_id: int, starts: str) -> OffsetsError:
        return ConfigError(
            f"The checkpoint {self.checkpoint.name} does not match job {state.job!r}: Spark's batch {batch_id} starts "
            f"with {starts}, which is not where the store stands. The checkpoint or the store was deleted or "
            "restored, and going on would repeat or lose records. Put the matching checkpoint back. Or go on from "
            "the stored positions, with empty state: use a new checkpoint folder, and give the Kafka source "
            f"startingOffsets='{json.dumps(nest(state.positions))}'."
        )
