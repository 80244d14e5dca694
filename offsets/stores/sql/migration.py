"""Runs Alembic. Only `migrate` pays for importing it."""

from __future__ import annotations

import io
import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection

from offsets.errors import ConfigError

_PACKAGE = Path(__file__).parents[2]
# Alembic keeps its context in module globals, so concurrent migrations would use each other's connections.
_ALEMBIC_LOCK = threading.Lock()


def _config(**attributes: object) -> Config:
    # The wheel holds the folder inside the package; a checkout, beside it.
    folder = next(path for path in (_PACKAGE / "migrations", _PACKAGE.parent / "migrations") if path.is_dir())
    config = Config(attributes=attributes)
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


def upgrade(connection: Connection) -> None:
    with _ALEMBIC_LOCK:
        command.upgrade(_config(connection=connection), "head")


def upgrade_sql(dialect: str, from_revision: str | None) -> str:
    output = io.StringIO()
    config = _config(dialect_name=dialect, output_buffer=output, literal_binds=True)
    try:
        with _ALEMBIC_LOCK:
            command.upgrade(config, f"{from_revision}:head" if from_revision else "head", sql=True)
    except (CommandError, ValueError):
        raise ConfigError(
            f"There is no schema revision {from_revision!r}. `python -m offsets migrate --check` names the store's."
        ) from None
    return output.getvalue()
