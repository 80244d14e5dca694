"""Commands for getting started."""

from __future__ import annotations

from pathlib import Path

import click

from offsets.cli import options
from offsets.cli.inspection import serve_page
from offsets.cli.options import flag, valued
from offsets.cli.output import say
from offsets.errors import ConfigError
from offsets.stores import open_store

commands = click.Group()


@commands.command(epilog="Example: offsets migrate --store postgresql://shop@localhost/shop")
@options.store
@flag("--sql", help="Print the statements for a new store; run nothing.")
@valued("--from-revision", metavar="REVISION", help="With --sql: for a store at this schema, such as 0001.")
@flag("--check", help="Change nothing; exit 0 only if up to date.")
@options.command_config
def migrate(store: str | None, sql: bool, from_revision: str | None, check: bool, command_config: Path | None) -> None:
    """Create the store's tables, or bring them up to date."""
    if sql and check:
        raise ConfigError("Give either --sql or --check, not both.")
    if from_revision and not sql:
        raise ConfigError("--from-revision needs --sql. Without --sql, migrate reads the revision from the store.")
    if sql:
        print(open_store(store or "postgresql://").migration_sql(from_revision), end="")
        return
    with open_store(store, options.kafka_settings(command_config)) as opened:
        if check:
            opened.check()
        else:
            opened.migrate()
        say(f"The store {opened.location} is up to date.")


@commands.command(epilog="Example: offsets demo --ui")
@options.store
@flag("--ui", "with_page", help="Instead, show the web page with live jobs.")
@options.port
def demo(store: str | None, with_page: bool, port: int) -> None:
    """Kill a real Spark job inside a batch, and see each order land once. Needs only Java."""
    from offsets.cli.demo import run_demo

    if not with_page:
        return run_demo(store)
    from offsets.cli.demo_live import run_live_demo

    return run_live_demo(store, lambda url: serve_page(url, port))
