"""Fetches server jars from Maven Central with the Ivy that ships in pyspark, and caches them."""

from __future__ import annotations

import hashlib
import tempfile
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from offsets.errors import ConfigError, UnavailableError
from offsets.java import cache_directory, java_command
from offsets.testing.processes import Child, wait_until

_SETTINGS = """<ivysettings><settings defaultResolver="central"/>
<resolvers><ibiblio name="central" m2compatible="true"/></resolvers></ivysettings>"""
_MODULE = """<ivy-module version="2.0"><info organisation="offsets" module="jars"/>
<dependencies>{}</dependencies></ivy-module>"""
_DEPENDENCY = '<dependency org="{}" name="{}" rev="{}" conf="default->default"/>'

# For the environment. A JVM that lives for seconds spends more on its optimising compiler than it gains.
SHORT_LIVED_JVMS = {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"}


def spark_home() -> Path:
    spec = find_spec("pyspark")
    if spec is None or spec.origin is None:
        raise ConfigError("pyspark is not installed. Run: pip install pyspark")
    return Path(spec.origin).parent


def fetch_jars(name: str, *coordinates: str) -> Path:
    """The folder that holds these `group:artifact:version` jars and all that they need."""
    digest = hashlib.sha256(" ".join(coordinates).encode()).hexdigest()[:12]
    folder = cache_directory() / f"{name.lower()}-{digest}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _resolve(name, coordinates, Path(scratch)).rename(folder)
    return folder


def _resolve(name: str, coordinates: tuple[str, ...], scratch: Path) -> Path:
    (scratch / "settings.xml").write_text(_SETTINGS)
    dependencies = "".join(_DEPENDENCY.format(*coordinate.split(":")) for coordinate in coordinates)
    (scratch / "ivy.xml").write_text(_MODULE.format(dependencies))
    command = [
        *(java_command(), "-jar", next((spark_home() / "jars").glob("ivy-*.jar"))),
        *("-settings", "settings.xml", "-ivy", "ivy.xml", "-cache", "cache"),
        *("-types", "jar", "bundle", "-retrieve", "lib/[organisation]-[artifact](-[classifier]).[ext]"),
    ]
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with (
        Child(command, scratch / "ivy.log", cwd=scratch) as ivy,
        Progress(*columns, console=Console(stderr=True)) as progress,
    ):
        task = progress.add_task(f"Downloading {name} (first time only)", total=None)

        def finished() -> bool:
            # Each jar is first found, then downloaded.
            found, downloaded = ivy.output.count("\tfound "), ivy.output.count("[SUCCESSFUL ]")
            progress.update(task, total=2 * found if downloaded else None, completed=found + downloaded)
            return ivy.process.poll() is not None

        wait_until(finished, f"the download of {name}", timeout=1800)
        if ivy.wait():
            raise UnavailableError(
                f"Could not download {name} from Maven Central. Check the network and try again.\n" + ivy.output[-1500:]
            )
        progress.update(task, total=1, completed=1)
    return scratch / "lib"
