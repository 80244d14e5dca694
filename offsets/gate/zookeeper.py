"""Stop when a ZooKeeper node is created."""

from __future__ import annotations

from offsets.errors import ConfigError
from offsets.extras import require
from offsets.gate.sources import Launch, StopSource
from offsets.redaction import without_credentials

_TIMEOUT = 2


class ZooKeeperNode(StopSource):
    """Stops once the node `path` exists, then deletes it."""

    def __init__(self, hosts: str, path: str) -> None:
        if not path.startswith("/") or path == "/":
            raise ConfigError(f"A ZooKeeper node's path looks like /jobs/orders/stop, not {path!r}.")
        self._kazoo, self._hosts, self._path = require("kazoo.client", "zookeeper"), hosts, path
        self.name = f"ZooKeeper node {path} at {without_credentials(hosts)}"

    def open(self, launch: Launch) -> None:
        self._client = self._kazoo.KazooClient(self._hosts, connection_retry={"max_tries": -1, "max_delay": 2})
        self._connected = self._client.start_async()

    def requested(self) -> bool:
        if not self._connected.wait(_TIMEOUT):
            raise ConnectionError("ZooKeeper does not answer")
        return self._client.exists_async(self._path).get(timeout=_TIMEOUT) is not None

    def use_up(self) -> None:
        if self.requested():
            self._client.delete_async(self._path).get(timeout=_TIMEOUT)

    def close(self) -> None:
        self._client.stop()
        self._client.close()
