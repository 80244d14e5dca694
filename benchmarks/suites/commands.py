"""Every operator's command, on a store with 1,000 jobs and a million ledger rows; and a stop of an idle job."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

from benchmarks.contenders import ARROW
from benchmarks.install import output_of
from benchmarks.lab import Lab
from benchmarks.report import Column, Report
from benchmarks.workloads import ORDERS
from offsets import Jobs

_SECONDS = Column("seconds", "s", 2)
_JOBS = _BATCHES = 1000
# Copies of one real job, each of which has read partition 0 one offset at a time.
_FILL = """
    CREATE TEMPORARY TABLE names AS SELECT 'copy-' || n AS name FROM generate_series(1, {jobs}) AS n;
    INSERT INTO offsets_jobs SELECT name, generation, run, token, {batches}, 0, origin
        FROM offsets_jobs, names WHERE job = '{job}';
    INSERT INTO offsets_runs (job, number, token, driver, started_at, ended_at, clean, reason)
        SELECT name, number, token, driver, started_at, ended_at, clean, reason
        FROM offsets_runs, names WHERE job = '{job}';
    INSERT INTO offsets_events SELECT name, number, after_batch, kind, message, positions, at
        FROM offsets_events, names WHERE job = '{job}';
    INSERT INTO offsets_positions SELECT name, topic, partition, CASE partition WHEN 0 THEN {batches} ELSE 0 END
        FROM offsets_positions, names WHERE job = '{job}';
    INSERT INTO offsets_batches (job, number, generation, run, ranges, records, lag, outputs, planned_at, completed_at)
        SELECT name, n, 'g', 1, json_build_array(json_build_array('{topic}', 0, n - 1, n)), 1, 0, '[]', now(), now()
        FROM names, generate_series(1, {batches}) AS n;
    ANALYZE"""


def run(lab: Lab) -> Iterator[Report]:
    report, url = Report("commands", {"jobs": _JOBS, "ledger_rows": _JOBS * _BATCHES}, [_SECONDS]), lab.database.url
    for arrow in lab.chosen(ARROW):
        with lab.topic(ORDERS, 16 * _BATCHES) as topic, lab.attempt("commands"):
            topic.fill()
            _forget_jobs(lab)
            with (job := lab.job(arrow, topic)).launch() as child:
                job.wait_for_all(child)
                start = time.perf_counter()
                Jobs(url).stop(job.name)
                report.rows["Jobs.stop, of an idle job"] = {_SECONDS.key: time.perf_counter() - start}
            lab.database.connection.execute(_FILL.format(jobs=_JOBS, batches=_BATCHES, job=job.name, topic=topic.name))
            (file := lab.directory / "offsets.csv").write_text(f"{topic.name},0,5\n")
            of_one = [
                *("show", "history", "verify", "export", "dead-letters", "stop", "pause", "resume"),
                *(f"skip {topic.name}:1:1", "reset --to-batch 500", "reset --all-topics --to-earliest --execute"),
                *(f"import --from-file {file} --execute", "delete --execute"),
            ]
            commands = {f"{verb}, all jobs": [verb] for verb in ("migrate", "show", "verify")}
            for verb, *more in map(str.split, of_one):
                commands[" ".join([verb, *(word for word in more if word.startswith("--"))])] = [verb, "copy-7", *more]
            for label, words in commands.items():
                start = time.perf_counter()
                output_of(sys.executable, "-m", "offsets", *words, "--store", url)
                report.rows[label] = {_SECONDS.key: time.perf_counter() - start}
            _forget_jobs(lab)
    yield report


def _forget_jobs(lab: Lab) -> None:
    tables = "jobs", "positions", "batches", "runs", "events", "signals"
    lab.database.connection.execute(f"TRUNCATE {', '.join(f'offsets_{name}' for name in tables)}")
