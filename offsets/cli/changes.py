"""Commands that change where a job stands."""

from __future__ import annotations

from typing import Any

import click

from offsets.cli import options
from offsets.cli.options import flag, valued, with_jobs
from offsets.cli.output import print_json, print_table, say
from offsets.errors import ConfigError
from offsets.jobs import Jobs
from offsets.model import Partition
from offsets.operations.formats import format_positions

commands = click.Group()

_dry_run = flag("--dry-run", help="Only show what would change.")
_execute = flag("--execute", help="Make the change.")
_reason = valued("--reason", help="Why; kept in the history.")
_force = flag("--force", help="Even if an unfinished batch may already be published, or state is dropped.")
_from_file = valued(
    "--from-file", type=options.FILE, metavar="FILE", help="Lines of topic,partition,offset, or Spark's JSON."
)


def _executes(execute: bool, dry_run: bool, default: bool = False) -> bool:
    if execute and dry_run:
        raise ConfigError("Give either --execute or --dry-run, not both.")
    return execute or (default and not dry_run)


def _say_outcome(executed: bool) -> None:
    say("Done." if executed else "This is a preview. Add --execute to make the change.")


def _print_move(move: dict[str, Any], as_json: bool, as_csv: bool = False) -> None:
    rows = move["partitions"]
    if as_json:
        print_json(move)
    elif as_csv:
        print(
            format_positions({Partition(row["topic"], row["partition"]): row["after"] for row in rows}, "csv"), end=""
        )
    else:
        header = "JOB", "TOPIC", "PARTITION", "CURRENT-OFFSET", "NEW-OFFSET", "REPEATED", "SKIPPED"
        print_table(header, ([move["job"], *row.values()] for row in rows))
    say("\n".join([f"{move['repeated']} offsets will be repeated and {move['skipped']} skipped.", *move["notes"]]))
    _say_outcome(move["executed"])


@commands.command(epilog="Example: offsets reset orders --all-topics --to-datetime 2026-05-01T12:00:00 --execute")
@options.job
@flag("--to-earliest", help="To the start of the log.")
@flag("--to-latest", help="To the end of the log.")
@flag("--to-current", help="Stay; only start a new generation.")
@valued("--to-offset", type=int, metavar="N", help="To this offset.")
@valued("--shift-by", type=int, metavar="N", help="By this many offsets; negative goes back.")
@valued("--to-datetime", metavar="TIME", help="ISO 8601; UTC unless it has a zone.")
@valued("--by-duration", metavar="PnDTnHnMnS", help="To this long ago.")
@_from_file
@valued("--to-batch", type=int, metavar="N", help="To where this batch began.")
@valued("--topic", "topics", multiple=True, metavar="T[:0,1]", help="Only this topic; may be repeated.")
@flag("--all-topics", help="Every topic of the job.")
@_dry_run
@_execute
@flag("--export", help="Print the new offsets as Kafka's CSV.")
@_reason
@_force
@options.as_json
@options.bootstrap_server
@with_jobs
def reset(jobs: Jobs, dry_run: bool, execute: bool, export: bool, as_json: bool, **rest: Any) -> None:
    """Move a stopped job, with the flags of kafka-consumer-groups.sh."""
    _print_move(jobs.reset(**rest, execute=_executes(execute, dry_run)), as_json, export)


@commands.command(
    "import", epilog="Example: offsets import orders --from-checkpoint /data/checkpoints/orders --execute"
)
@options.job
@_from_file
@valued("--from-group", metavar="GROUP", help="A consumer group.")
@valued("--from-checkpoint", metavar="PATH", help="A Structured Streaming checkpoint.")
@_dry_run
@_execute
@_reason
@_force
@options.as_json
@options.bootstrap_server
@with_jobs
def import_(jobs: Jobs, dry_run: bool, execute: bool, as_json: bool, **rest: Any) -> None:
    """Take a job's positions from a file, a consumer group or a checkpoint."""
    _print_move(jobs.import_(**rest, execute=_executes(execute, dry_run)), as_json)


@commands.command(epilog="Example: offsets skip orders orders:0:42 --reason 'truncated by the producer'")
@options.job
@click.argument("record", metavar="TOPIC:PARTITION:OFFSET")
@_dry_run
@flag("--execute", help="The default here, since nothing is lost.")
@_reason
@_force
@with_jobs
def skip(jobs: Jobs, job: str, record: str, dry_run: bool, execute: bool, reason: str | None, force: bool) -> None:
    """Set one poison record aside as a dead letter, and keep its neighbours."""
    executes = _executes(execute, dry_run, default=True)
    jobs.skip(job, record, reason=reason, force=force, execute=executes)
    say(f"The job {'will' if executes else 'would'} keep {record} as a dead letter when it next runs.")


@commands.command(epilog="Example: offsets delete orders --execute")
@options.job
@_dry_run
@_execute
@_force
@options.as_json
@with_jobs
def delete(jobs: Jobs, job: str, dry_run: bool, execute: bool, force: bool, as_json: bool) -> None:
    """Remove a stopped job from the store. Its output stays."""
    gone = jobs.delete(job, force=force, execute=_executes(execute, dry_run))
    if as_json:
        print_json(gone)
    else:
        print_table(("TOPIC", "PARTITION", "CURRENT-OFFSET"), (list(row.values()) for row in gone["partitions"]))
    say(
        f"These positions go, with the history of {gone['batches']} batches and {gone['dead_letters']} dead letters. "
        "A job of this name would start afresh and repeat its output."
    )
    _say_outcome(gone["executed"])
