"""Commands that run, stop and pause jobs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import click

from offsets.cli import options
from offsets.cli.options import flag, valued, with_jobs
from offsets.cli.output import say
from offsets.jobs import STOP_TIMEOUT, Jobs
from offsets.operations.formats import parse_moment

commands = click.Group()

_timeout = valued(
    "--timeout",
    type=click.FloatRange(0),
    default=STOP_TIMEOUT,
    metavar="SECONDS",
    help="How long to wait for the batch in flight.",
)


@commands.command(epilog="Example: offsets stop orders --timeout 600 --yarn http://resourcemanager:8088")
@options.job
@_timeout
@valued("--yarn", metavar="URL", help="At the timeout, have this ResourceManager kill it.")
@with_jobs
def stop(jobs: Jobs, job: str, timeout: float, yarn: str | None) -> None:
    """Let the batch in flight finish, and wait until the run has ended."""
    say(jobs.stop(job, timeout=timeout, yarn=yarn, progress=say))


@commands.command(epilog="Example: offsets pause orders")
@options.job
@_timeout
@with_jobs
def pause(jobs: Jobs, job: str, timeout: float) -> None:
    """Start no more batches until resume, even after a restart."""
    jobs.pause(job, timeout=timeout, progress=say)
    say(f"Job {job} is paused.")


@commands.command(epilog="Example: offsets resume orders")
@options.job
@with_jobs
def resume(jobs: Jobs, job: str) -> None:
    """Undo a pause."""
    jobs.resume(job)
    say(f"Job {job} may run again.")


@commands.command(epilog="Example: offsets run orders --bootstrap-server localhost:9092 --topic orders --table orders")
@options.job
@valued("--topic", required=True, multiple=True, metavar="T", help="A topic of JSON objects; may be repeated.")
@valued("--table", required=True, metavar="NAME", help="An existing table in the store's database.")
@valued("--bootstrap-server", metavar="HOST:PORT", help="The brokers.")
@valued("--key", multiple=True, metavar="COLUMN", help="Upsert by this; may be repeated.")
@valued("--latest-by", multiple=True, metavar="COLUMN", help="With --key: the row with the highest value wins.")
@valued("--start", default="earliest", metavar="WHEN", help="At first launch: earliest, latest or a time.")
@valued("--until", metavar="WHEN", help="caught_up, or a time.")
@flag("--dead-letters", help="Set bad records aside and go on.")
@options.store
@options.command_config
def run(
    job: str,
    topic: Sequence[str],
    table: str,
    bootstrap_server: str | None,
    key: Sequence[str],
    latest_by: Sequence[str],
    start: str,
    until: str | None,
    dead_letters: bool,
    store: str | None,
    command_config: Path | None,
) -> None:
    """Load JSON records into a table, exactly once, with no code and no JVM."""
    from offsets.cli.progress import ProgressBar
    from offsets.loader import Loader
    from offsets.stream import DirectStream

    def bound(text: str) -> str | datetime:
        return parse_moment(text)[0] if text[:1].isdigit() else text.lower().replace("-", "_")

    stream = DirectStream(
        job,
        kafka=options.kafka_settings(command_config, bootstrap_server),
        topics=topic,
        store=store,
        engine="arrow",
        start=bound(start),
        listeners=[ProgressBar()] if sys.stderr.isatty() else [],
    )
    loader = Loader(table, _split_names(key), dead_letters, _split_names(latest_by))
    loader.check(store)
    result = stream.run(loader, until=until and bound(until))
    say(f"Job {job} read {result.records:,} records in {result.batches:,} batches, and stopped: {result.reason}.")


def _split_names(arguments: Sequence[str]) -> list[str]:
    return [name.strip() for argument in arguments for name in argument.split(",")]
