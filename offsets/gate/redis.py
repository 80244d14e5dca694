"""Stop when a Redis key is set."""

from __future__ import annotations

from typing import Any

from offsets.errors import ConfigError
from offsets.extras import require
from offsets.gate.sources import StopSource
from offsets.redaction import without_credentials


def redis_client(url: str) -> Any:
    """It connects at first use."""
    try:
        return require("redis", "redis").Redis.from_url(url, socket_timeout=2, socket_connect_timeout=2)
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError("That is not a Redis URL. Write redis://:password@host:6379/0.") from None


class RedisKey(StopSource):
    """Stops once `key` exists, then deletes it."""

    def __init__(self, url: str, key: str) -> None:
        self._client, self._key = redis_client(url), key
        self.name = f"Redis key {key} at {without_credentials(url)}"

    def requested(self) -> bool:
        return bool(self._client.exists(self._key))

    def use_up(self) -> None:
        self._client.delete(self._key)

    def close(self) -> None:
        self._client.close()
