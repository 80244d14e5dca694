"""Where Java and its downloaded jars are."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from platformdirs import user_cache_path

from offsets.errors import ConfigError


def java_command() -> str:
    """Found the way Spark's own scripts find it."""
    home = os.environ.get("JAVA_HOME")
    if found := shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        return found
    where = f"in JAVA_HOME ({home})" if home else "on PATH"
    raise ConfigError(f"No Java was found {where}. Install Java 25 (17 for Spark 3.5) and point JAVA_HOME at it.")


def cache_directory() -> Path:
    return Path(os.environ.get("OFFSETS_CACHE") or user_cache_path("offsets"))
