"""A job's health, in Burrow's terms. It needs only the store and the broker, so a dead job shows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from offsets.model import JobStatus, LedgerRow

WINDOW = 10
STALL_SECONDS = 60


def judge(
    status: JobStatus, recent: Sequence[LedgerRow], lag: int | None, lag_seconds: float | None, warnings: Sequence[str]
) -> tuple[str, str]:
    """The state and its cause. `lag_seconds` is 0 where the lag is only transaction markers."""
    run, state = status.run, status.state
    is_behind = bool(lag) and lag_seconds != 0
    if run and status.phase == "crashed":
        return "STOP", f"Run {run.number} on {run.driver['host']} crashed; start the job again. Cause: {run.reason}"
    if not status.alive and is_behind:
        return "STOP", f"The job is stopped, and {lag} offsets wait. Start it."
    if run and status.phase in ("running", "stopping") and is_behind:
        completions = [row.completed_at for row in recent if row.completed_at]
        longest = max(
            ((row.completed_at - row.planned_at).total_seconds() for row in recent if row.completed_at), default=0
        )
        patience = max(STALL_SECONDS, 6 * run.driver.get("interval", 0), 3 * longest)
        quiet = (status.seen_at - max([run.started_at, *completions])).total_seconds()
        if min(quiet, quiet if lag_seconds is None else lag_seconds) > patience:
            return (
                "STALL",
                f"No batch has committed for {quiet:.0f} s, and {lag} offsets wait. Look at the driver's log.",
            )
    if any(state.positions.get(at.source, at.offset) < at.offset for at in state.origin.rewound_from):
        return "REWIND", "The job was moved back and has not yet passed where it stood. `offsets history` says why."
    if warnings:
        return "WARN", warnings[0]
    lags = [row.lag or 0 for row in recent]
    if (
        is_behind
        and len(lags) >= WINDOW
        and all(0 < earlier <= later for earlier, later in pairwise(lags))
        and lags[0] < lags[-1]
    ):
        return (
            "WARN",
            f"The lag has grown through the last {WINDOW} batches. Speed the handler up, or raise max_offsets.",
        )
    return "OK", ""
