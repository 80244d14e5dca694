"""A short wait for a server that is busy or moving."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from offsets.errors import UnavailableError

log = logging.getLogger("offsets")
P = ParamSpec("P")
T = TypeVar("T")


def patiently(seconds: float) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Repeats a call that raises `UnavailableError`, at random moments, so that rivals fall out of step."""

    def decorate(call: Callable[P, T]) -> Callable[P, T]:
        @wraps(call)
        def again(*arguments: P.args, **options: P.kwargs) -> T:
            deadline, level = time.monotonic() + seconds, logging.WARNING
            while time.monotonic() < deadline:
                try:
                    return call(*arguments, **options)
                except UnavailableError as error:
                    log.log(level, "Call %s will try again. %s", call.__qualname__, error)
                    # One warning for each call, which may make many attempts a second.
                    level = logging.DEBUG
                time.sleep(random.uniform(0.02, 0.2))
            return call(*arguments, **options)

        return again

    return decorate
