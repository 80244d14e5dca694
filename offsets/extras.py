"""Imports what only some users install."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from offsets.errors import ConfigError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ConfigError(f"This needs the package {package}. Install it, or the extra [{extra}].") from None
