"""Commands that look at jobs."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from offsets.cli import options
from offsets.cli.options import flag, valued, with_jobs
from offsets.cli.output import plain, print_jobs, print_json, print_table, say
from offsets.jobs import Jobs
from offsets.operations.formats import as_csv
from offsets.stores import open_store

commands = click.Group()

_WATCH_SECONDS = 2
_LOOPBACK = "127.0.0.1"


@commands.command(epilog="Example: offsets show orders --check")
@options.any_job
@options.as_json
@flag("--watch", help="Again every two seconds, until Ctrl-C.")
@flag("--check", help="Exit 1 unless every job's health is OK.")
@valued(
    "--alert",
    metavar="URL",
    envvar="OFFSETS_ALERT",
    help="With --check: tell of each change. Use the variable for a URL with a secret.",
)
@options.bootstrap_server
@with_jobs
def show(jobs: Jobs, job: str | None, as_json: bool, watch: bool, check: bool, alert: str | None) -> None:
    """Each job's state, health, positions and lag."""
    while True:
        reports = jobs.show(job)
        if watch and sys.stdout.isatty() and not as_json:
            print("\x1b[H\x1b[2J", end="")
        if as_json:
            print_json({"jobs": reports})
        elif reports:
            print_jobs(reports)
        else:
            say("This store has no jobs yet. A job appears when its stream first runs.")
        if alert and check:
            jobs.alert(reports, alert)
        if not watch:
            sys.exit(int(check and any(report["health"] != "OK" for report in reports)))
        time.sleep(_WATCH_SECONDS)


@commands.command(epilog="Example: offsets history orders --limit 100")
@options.job
@options.as_json
@valued("--limit", type=click.IntRange(1, 10**9), default=20, metavar="N", help="How many of the newest entries.")
@with_jobs
def history(jobs: Jobs, job: str, as_json: bool, limit: int) -> None:
    """A job's batches, runs and events, oldest first."""
    entries = jobs.history(job, limit)
    if as_json:
        print_json({"job": job, "history": entries})
    else:
        print_table(("TIME", "KIND", "WHAT"), ((each["at"], each["kind"], each["message"]) for each in entries))


@commands.command(epilog="Example: offsets verify orders")
@options.any_job
@options.as_json
@with_jobs
def verify(jobs: Jobs, job: str | None, as_json: bool) -> None:
    """Check that the ledger has no gap or overlap and agrees with the positions."""
    verdicts = jobs.verify(job)
    if as_json:
        print_json({"jobs": [{"job": name, "ok": not faults, "faults": faults} for name, faults in verdicts.items()]})
    else:
        for name, faults in verdicts.items():
            for line in faults or ["ok: no gap, no overlap, and the positions agree with the ledger"]:
                print(plain(f"{name}: {line}"))
    if any(verdicts.values()):
        say("The store's tables were changed by something else. Compare the output for these offsets with the topic.")
        sys.exit(1)


@commands.command(epilog="Example: offsets export orders > offsets.csv")
@options.job
@flag("--json", "as_json", help="Print Spark's offsets JSON.")
@flag("--force", help="Even if an unfinished batch may already be published.")
@with_jobs
def export(jobs: Jobs, job: str, as_json: bool, force: bool) -> None:
    """Print a job's positions as Kafka's CSV."""
    print(jobs.export(job, "json" if as_json else "csv", force=force), end="")


@commands.command("dead-letters", epilog="Example: offsets dead-letters orders --json > dead-letters.json")
@options.job
@flag("--json", "as_json", help="Export as JSON, with the bytes in base64.")
@flag("--export", help="Export as CSV, with the bytes as text.")
@valued("--limit", type=click.IntRange(1), metavar="N", help="Only the newest; a list shows 50, an export all.")
@with_jobs
def dead_letters(jobs: Jobs, job: str, as_json: bool, export: bool, limit: int | None) -> None:
    """List or export the records that a job has set aside."""
    letters = jobs.dead_letters(job, limit or (None if as_json or export else 50))
    columns = "at", "topic", "partition", "offset", "replayed", "reason", "key", "value"

    def cells(letter: dict[str, Any], most: int | None = None) -> list[object]:
        values = (letter[name] for name in columns)
        return [each[:most].decode(errors="backslashreplace") if isinstance(each, bytes) else each for each in values]

    if as_json:
        print_json({"job": job, "dead_letters": list(letters)})
    elif export:
        sys.stdout.writelines(as_csv([row]) for rows in ([columns], map(cells, letters)) for row in rows)
    else:
        print_table([name.upper() for name in columns], (cells(letter, 60) for letter in letters))


@commands.command(epilog="Example: OFFSETS_UI_TOKEN=... offsets ui --host 0.0.0.0")
@options.store
@options.port
@valued("--host", default=_LOOPBACK, help="Any address but loopback needs a token.")
@valued("--token", envvar="OFFSETS_UI_TOKEN", help="What visitors must know. Use the variable: ps shows options.")
@options.command_config
def ui(store: str | None, port: int, host: str, token: str | None, command_config: Path | None) -> None:
    """Serve a web page that shows every job, and can stop and pause them."""
    serve_page(store, port, host, token, options.kafka_settings(command_config))


def serve_page(
    store: str | None, port: int, host: str = _LOOPBACK, token: str | None = None, kafka: dict[str, str] | None = None
) -> None:
    from offsets.serving import Address
    from offsets.web import serve

    address, open_jobs = Address(port, host, token), partial(Jobs, store, kafka=kafka)
    with open_store(store, kafka) as opened:
        opened.check()
    server = serve(open_jobs, address)
    say(f"The page is at http://{quote(host)}:{server.port}/" + ("#token=YOUR-TOKEN" if token else ""))
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
    server.stop()
