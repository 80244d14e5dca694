"""The command line: a thin face over `offsets.Jobs`."""

from __future__ import annotations

import atexit
import gc
import signal
import sys

import click

from offsets.cli import changes, control, inspection, setup
from offsets.cli.output import say
from offsets.errors import OffsetsError

# Not Typer: importing it would take a third of the time of `show`.
app = click.Group(
    help="Kafka to PySpark, exactly once: see where each job stands, and stop, move or load it.",
    epilog='Shell completion: eval "$(_OFFSETS_COMPLETE=bash_source offsets)", or zsh_source.',
    context_settings={"max_content_width": 120},
)
for module in (setup, inspection, control, changes):
    for command in module.commands.commands.values():
        # Click would cut it off in the list of commands.
        command.short_help = command.help
        app.add_command(command)


def main() -> None:
    # Collecting cycles at exit would take a tenth of a short command's time.
    atexit.register(gc.freeze)
    try:
        sys.exit(app.main(prog_name="offsets", standalone_mode=False))
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except OffsetsError as error:
        say(f"Error: {error}")
        sys.exit(1)
