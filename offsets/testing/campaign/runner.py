"""Carries a schedule out."""

from __future__ import annotations

import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from offsets.batch import Handler
from offsets.testing.campaign.nemesis import Nemesis
from offsets.testing.campaign.schedule import Schedule
from offsets.testing.campaign.servers import Servers
from offsets.testing.campaign.trial import Trial
from offsets.testing.probes import Probes


@dataclass
class Result:
    schedule: Schedule
    # Empty if all is well.
    findings: list[str] = field(default_factory=list)
    fired: Counter[str] = field(default_factory=Counter)
    committed: int = 0
    aborted: int = 0
    snapshots: int = 0
    seconds: float = 0


def run_schedule(
    servers: Servers,
    schedule: Schedule,
    records: int,
    handler_for: Callable[[Probes], Handler] = lambda probes: probes.handle,
) -> Result:
    result, start = Result(schedule), time.monotonic()
    try:
        with Trial(servers, schedule) as trial:
            trial.set_up(handler_for)
            try:
                _strike_in_turn(trial, records, result.fired)
            except Exception:
                result.findings.append(trial.describe())
                raise
            result.findings = trial.verdict()
            result.committed, result.aborted = len(trial.feeder.committed), len(trial.feeder.aborted)
            result.snapshots = len(trial.snapshots)
    except Exception:
        result.findings.append(f"after {result.fired.total()} faults: {traceback.format_exc()}")
    result.seconds = time.monotonic() - start
    return result


def _strike_in_turn(trial: Trial, records: int, fired: Counter[str]) -> None:
    nemesis, strikes = Nemesis(trial), trial.schedule.strikes
    for strike in strikes:
        trial.strike = strike
        trial.feed(-(-records // len(strikes)))
        trial.hold_at(strike.step)
        trial.look()
        if strike.delay is not None:
            trial.release()
            time.sleep(strike.delay)
        for fault in strike.faults:
            getattr(nemesis, fault)()
            fired[fault] += 1
        trial.release()
        trial.look()
    trial.wait_for_feeder()
    trial.drain()
