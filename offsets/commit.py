"""The batch-completed callback: the only place where a batch moves positions."""

from __future__ import annotations

from collections.abc import Sequence

from offsets.batch import Batch, Handler, call_handler
from offsets.dead_letters import DeadLetters
from offsets.engines import Records
from offsets.errors import BadRecordError
from offsets.model import Event, Outcome, Plan, ends_of
from offsets.outputs import Outputs
from offsets.run import Run


def process_batch(
    run: Run,
    plan: Plan,
    records: Records,
    handler: Handler,
    events: Sequence[Event] = (),
    lag: int | None = None,
) -> None:
    """Store the plan, call the handler, and commit its output with the positions; or raise and commit nothing.

    `lag` is what remains to be read after this batch.
    """
    with run.reporter.batch(plan, records, lag, {**run.state.positions, **ends_of(plan.ranges)}) as report:
        is_repeated = run.state.pending is not None
        run.start_batch(plan, records.count)
        published = run.lease.get_excluded_records(plan) if is_repeated else None
        dead_letters = DeadLetters(plan.job, records, run.flood_guard, run.get_skipped_records(plan), published)

        def create_batch() -> Batch:
            outputs = Outputs(plan, run.destinations, records.spark, run.state.positions)
            return Batch(plan, records, run.lease.begin(plan), outputs, dead_letters, report.output)

        report.started()
        with call_handler(handler, create_batch) as batch:
            run.gate.raise_failure()
            letters = dead_letters.collect()
            excluded = dead_letters.get_excluded()
            outputs = batch._outputs
            try:
                outputs.prepare(report.output, excluded, is_resumed=published is not None)
                if outputs.has_replayable_output:
                    run.lease.mark_publishing(plan, excluded)
                outputs.publish(report.output)
                joined = outputs.joined_messages()
                batch._transaction.complete(Outcome(records.count, lag, events, report.outputs, letters, joined))
            except BadRecordError as error:
                error.job = plan.job
                raise
        run.flood_guard.remember(len(letters), records.count)
        run.batch_completed()
        run.reporter.happened(events)
