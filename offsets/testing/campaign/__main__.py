from __future__ import annotations

import gc
import json
import os
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import click

from offsets.testing.campaign.runner import Result, run_schedule
from offsets.testing.campaign.schedule import schedule_of
from offsets.testing.campaign.servers import Servers
from offsets.testing.clusters import spark_environment
from offsets.testing.jars import SHORT_LIVED_JVMS

_COUNT = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, multiple=True, help="Only this seed; may be repeated.")
@click.option("--runs", type=_COUNT, default=256, help="Seeds from 0 up.")
@click.option("--records", type=_COUNT, default=100_000, help="Committed in each run, at least.")
@click.option("--lanes", type=_COUNT, default=6, help="Runs at a time.")
def main(seed: tuple[int, ...], runs: int, records: int, lanes: int) -> None:
    """Run jobs under seeded faults, on three brokers and Postgres, and judge what landed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.update(SHORT_LIVED_JVMS, **spark_environment())
    # The imports' objects need not be scanned at each collection.
    gc.freeze()
    schedules, results = [schedule_of(each) for each in seed or range(runs)], []
    with Servers() as servers:
        # A JVM takes most of a small machine, so Spark runs take turns in a lane of their own.
        pools = {True: ThreadPoolExecutor(max(1, lanes - 1)), False: ThreadPoolExecutor(1)}
        for pool in pools.values():
            servers.callback(pool.shutdown, cancel_futures=True)
        servers.callback(servers.interrupted.set)
        trials = [pools[each.engine == "arrow"].submit(run_schedule, servers, each, records) for each in schedules]
        for trial in as_completed(trials):
            results.append(result := trial.result())
            what = result.schedule
            verdict = "\n  ".join(["FAILED", *result.findings]) if result.findings else "ok"
            line = f"seed {what.seed}: {what.store}, {what.engine}, {'+'.join(what.sinks)}, {result.seconds:.0f} s"
            click.echo(f"{line}: {verdict}", err=True)
    print(json.dumps(_summary(results), indent=1))
    sys.exit(int(any(each.findings for each in results)))


def _summary(results: list[Result]) -> dict[str, object]:
    fired = sum((each.fired for each in results), Counter[str]())
    return {
        "runs": len(results),
        "failed_seeds": sorted(each.schedule.seed for each in results if each.findings),
        **{name: sum(getattr(each, name) for each in results) for name in ("committed", "aborted", "snapshots")},
        "faults": fired.total(),
        "by_fault": dict(sorted(fired.items())),
        "by_store": Counter(each.schedule.store for each in results),
        "by_engine": Counter(each.schedule.engine for each in results),
        "by_sink": Counter(sink for each in results for sink in each.schedule.sinks),
    }


if __name__ == "__main__":
    main()
