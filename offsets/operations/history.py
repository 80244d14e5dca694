"""A job's past, as one list."""

from __future__ import annotations

from typing import Any

from offsets.model import Event, History, JobStatus, LedgerRow, RunRecord, listed, nest


def history_entries(status: JobStatus, past: History[LedgerRow]) -> list[dict[str, Any]]:
    live = status.run.number if status.run and status.alive else None
    entries = [
        *map(_batch_entry, past.batches),
        *(entry for run in past.runs for entry in _run_entries(run, run.number == live)),
        *map(_event_entry, past.events),
    ]
    return sorted(entries, key=lambda entry: entry["at"])


def _batch_entry(batch: LedgerRow) -> dict[str, Any]:
    outcome = f"{batch.records} records" if batch.completed_at else "unfinished"
    return {
        "at": batch.completed_at or batch.planned_at,
        "kind": "batch",
        "message": f"Batch {batch.number}, {outcome}: {listed(batch.ranges, 3)}",
        **vars(batch),
        "ranges": [each._asdict() for each in batch.ranges],
    }


def _run_entries(run: RunRecord, alive: bool) -> list[dict[str, Any]]:
    started = f"Run {run.number} started on {run.driver['host']}."
    if not run.ended_at and not alive:
        started += f" Then {run.reason}."
    entries = [{"at": run.started_at, "kind": "run_started", "message": started, "run": run.number, **run.driver}]
    if run.ended_at:
        ended = f"Run {run.number} {'stopped' if run.clean else 'failed'}: {run.reason}"
        entries.append(
            {"at": run.ended_at, "kind": "run_ended", "message": ended, "run": run.number, "clean": run.clean}
        )
    return entries


def _event_entry(event: Event) -> dict[str, Any]:
    return {"at": event.at, "kind": event.kind, "message": event.message, "positions": nest(event.positions)}
