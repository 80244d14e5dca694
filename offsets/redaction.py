"""Keeps secrets out of messages."""

from __future__ import annotations

import os
import re
import traceback

from offsets.errors import OffsetsError

# In Azure's URLs, what precedes the "@" is a container.
_USER_INFO = re.compile(r"(\b(?:abfs|wasb)s?://[a-z0-9$-]+@)|(?<=://)\S*@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")


def without_credentials(text: object) -> str:
    return _QUERY.sub(r"\1", _USER_INFO.sub(r"\1", str(text)))


def describe_failure(error: BaseException) -> str:
    """For the store and for listeners. Only our own messages are known to hold no secret."""
    if isinstance(error, OffsetsError):
        return f"{type(error).__name__}: {error}".replace("\0", "")
    places = traceback.extract_tb(error.__traceback__)
    where = f" at {os.path.basename(places[-1].filename)}:{places[-1].lineno}" if places else ""
    return f"{type(error).__name__}{where}; the driver's log has the message"
