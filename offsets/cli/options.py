"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from offsets.jobs import Jobs
from offsets.operations.files import read_properties

Command = Callable[..., None]

flag = partial(click.option, is_flag=True)
valued = partial(click.option, show_default=True, show_envvar=True)
FILE = click.Path(path_type=Path)

job = click.argument("job")
any_job = click.argument("job", required=False)
store = valued(
    "--store",
    envvar="OFFSETS_STORE",
    metavar="URL",
    help="postgresql://USER@HOST/DB, sqlite:///FILE or kafka://HOST:PORT/GROUP. "
    "Use the variable for a URL with a password.",
)
port = valued(
    "--port", type=click.IntRange(0, 65535), default=8642, help="The port of the web page; 0 picks a free one."
)
as_json = flag("--json", "as_json", help="Print JSON.")
bootstrap_server = valued(
    "--bootstrap-server", metavar="HOST:PORT", help="Instead of the brokers that the job remembers."
)
command_config = valued(
    "--command-config", type=FILE, metavar="FILE", help="Kafka client properties, such as credentials."
)


def kafka_settings(command_config: Path | None, bootstrap_server: str | None = None) -> dict[str, str]:
    return (read_properties(command_config) if command_config else {}) | (
        {"bootstrap.servers": bootstrap_server} if bootstrap_server else {}
    )


def with_jobs(command: Command) -> Command:
    """Adds the options that name a store, and passes its `Jobs` as the first argument."""

    @store
    @command_config
    @wraps(command)
    def opened(
        store: str | None, command_config: Path | None, bootstrap_server: str | None = None, **rest: Any
    ) -> None:
        command(Jobs(store, kafka=kafka_settings(command_config, bootstrap_server)), **rest)

    return opened
