"""Kafka to PySpark, exactly once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from offsets.errors import (
    BadRecordError,
    BatchError,
    ConfigError,
    DataLossError,
    FencedError,
    OffsetsError,
    StoreError,
    UnavailableError,
)

if TYPE_CHECKING:
    from offsets import gate, monitor, testing
    from offsets.batch import Batch
    from offsets.engines.session import spark_session
    from offsets.jobs import Jobs
    from offsets.model import Range, RunResult
    from offsets.stores import GroupStore, migrate
    from offsets.stream import DirectStream
    from offsets.structured import StructuredStream
    from offsets.together import run_together

# Imported at first use: a job needs no operator's verbs, and `show` needs no stream.
_HOMES = {
    "Batch": "batch",
    "DirectStream": "stream",
    "GroupStore": "stores",
    "Jobs": "jobs",
    "Range": "model",
    "RunResult": "model",
    "StructuredStream": "structured",
    "migrate": "stores",
    "run_together": "together",
    "spark_session": "engines.session",
}

__all__ = [
    "BadRecordError",
    "Batch",
    "BatchError",
    "ConfigError",
    "DataLossError",
    "DirectStream",
    "FencedError",
    "GroupStore",
    "Jobs",
    "OffsetsError",
    "Range",
    "RunResult",
    "StoreError",
    "StructuredStream",
    "UnavailableError",
    "gate",
    "migrate",
    "monitor",
    "run_together",
    "spark_session",
    "testing",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'offsets' has no attribute {name!r}")
    module = import_module(f"offsets.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
