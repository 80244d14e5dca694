"""Installs the peers into the cache, apart from the project's own environment."""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from offsets import ConfigError, OffsetsError
from offsets.java import cache_directory


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=1800)
    if done.returncode:
        raise OffsetsError(f"{command[0]} ended with code {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout.strip()


def program(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise ConfigError(f"The benchmarks need {name}. Install it, or add its folder to PATH.")


def python_with(name: str, *requirements: str, interpreter: str = sys.executable) -> Path:
    """The interpreter of a virtual environment that has these packages."""
    digest = hashlib.sha256(" ".join([sys.version, interpreter, *requirements]).encode()).hexdigest()[:12]
    folder = cache_directory() / f"{name}-{digest}"
    python, complete = folder / "bin" / "python", folder / "complete"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (complete.exists() and python.exists()):
            print(f"Installing {name} (first time only)", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            output_of(program("uv"), "venv", "--python", interpreter, folder)
            # Otherwise the first timed launch would pay for compiling.
            output_of(program("uv"), "pip", "install", "--compile-bytecode", "--python", python, *requirements)
            complete.touch()
    return python


def version_in(python: Path | str, package: str) -> str:
    return output_of(python, "-c", f"from importlib.metadata import version; print(version({package!r}))")
