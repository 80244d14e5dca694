"""Checks of simple arguments."""

from __future__ import annotations

import re
import threading

from offsets.errors import ConfigError
from offsets.model import REPLAY_SUFFIX, JobState


def one_of(argument: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise ConfigError(f"{argument} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


def seconds(argument: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 <= value < threading.TIMEOUT_MAX:
        raise ConfigError(f"{argument} must be a number of seconds, zero or more; not {value!r}.")
    return value


def job_name(job: str) -> str:
    if not isinstance(job, str) or not re.fullmatch(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}", job):
        raise ConfigError(f"A job's name is 1 to 200 printable characters, not {job!r}.")
    return job


def refuse_reserved_name(job: str, stored: JobState | None) -> None:
    """An ordinary job that the store already has under such a name may continue."""
    if job.endswith(REPLAY_SUFFIX) and (stored is None or stored.is_replay):
        raise ConfigError(
            f"The job name {job!r} ends in {REPLAY_SUFFIX!r}, which is reserved for replays. Choose another name."
        )
