"""What a seed stands for."""

from __future__ import annotations

import random
from dataclasses import dataclass

from offsets.testing.faults import ALL_STEPS, STEPS
from offsets.testing.probes import OTHER_SINKS, SQL_SINKS

# Fault -> its weight. Those that restart a server or a JVM cost seconds, and so are rarer.
_DRIVER = {"driver_killed": 12, "driver_terminated": 5, "driver_frozen": 4, "rival": 8}
_KAFKA = {"broker_killed": 0.2, "broker_restarted": 0.15, "broker_frozen": 0.5, "new_partitions": 3, "compaction": 1}
_POSTGRES = {
    "postgres_crashed": 3,
    "postgres_restarted": 2,
    "postgres_disk_full": 1.5,
    "connection_cut": 6,
    "connection_frozen": 4,
    "commit_reply_dropped": 6,
}
_JVM: dict[str, float] = {"jvm_killed": 12, "jvm_terminated": 12, "jvm_frozen": 24}
_EXECUTOR: dict[str, float] = {"executor_killed": 60, "executor_terminated": 60, "executor_frozen": 60}
FAULTS = (*_DRIVER, *_KAFKA, *_POSTGRES, *_JVM, *_EXECUTOR, "failover", "driver_disk_full")
# These leave the driver where it is held, so another fault can follow at the same moment.
_MIXABLE = ("connection_cut", "postgres_crashed", "postgres_restarted", "new_partitions", "broker_killed")
# These need the commit of a batch to be still ahead.
_STEP_FOR = {"commit_reply_dropped": "moved", "driver_disk_full": "planned", "postgres_disk_full": "planned"}


@dataclass(frozen=True)
class Strike:
    """`faults` hit while the driver is held at `step`; or, with a `delay`, that many seconds after it goes on."""

    faults: tuple[str, ...]
    step: str
    delay: float | None = None


@dataclass(frozen=True)
class Schedule:
    seed: int
    # "postgres", "pgbouncer", "sqlite" or "group".
    store: str
    # "arrow", "spark" in local mode, or "cluster".
    engine: str
    sinks: tuple[str, ...]
    strikes: tuple[Strike, ...]


def schedule_of(seed: int) -> Schedule:
    chance = random.Random(seed)
    engine = "cluster" if seed % 129 == 63 else "spark" if seed % 43 == 20 else "arrow"
    store = ("postgres", "group", "postgres", "pgbouncer", "postgres", "group", "sqlite")[seed % 7]
    on_postgres = store in ("postgres", "pgbouncer")
    possible = OTHER_SINKS if store == "group" else (*SQL_SINKS, *OTHER_SINKS)
    sinks = tuple(chance.sample(possible, chance.choice((1, 1, 1, 2, 3))))
    publishes = set(sinks) - {*SQL_SINKS, *(["produce"] if store == "group" else [])}

    weights: dict[str, float] = {**_DRIVER, **_KAFKA, **(_POSTGRES if on_postgres else {})}
    weights |= {} if engine == "arrow" else _JVM | (_EXECUTOR if engine == "cluster" else {})
    # A store that falls back behind another sink stops the job for an operator, which a test of its own shows.
    weights |= {"failover": 6} if on_postgres and not publishes else {}
    weights |= {"driver_disk_full": 2} if engine == "arrow" and (store == "sqlite" or "files" in sinks) else {}

    def strike() -> Strike:
        faults = chance.choices(list(weights), list(weights.values()))
        step = _STEP_FOR.get(faults[0]) or chance.choice((ALL_STEPS if publishes else STEPS)[1:])
        if faults[0] in _MIXABLE and chance.random() < 0.5:
            faults.append(chance.choice(list(_DRIVER)))
        may_drift = faults[0] in ("driver_killed", "driver_terminated", "driver_frozen", *_MIXABLE) and len(faults) == 1
        return Strike(tuple(faults), step, chance.uniform(0, 0.05) if may_drift and chance.random() < 0.5 else None)

    return Schedule(seed, store, engine, sinks, tuple(strike() for _ in range(8 if engine == "arrow" else 5)))
