"""The gate decides whether another batch may start. Pass these ways to stop as `stop_on`."""

from offsets.gate.hbase import HBaseCell
from offsets.gate.marker import MarkerAppears, MarkerDisappears
from offsets.gate.ports import HttpEndpoint, KillSocket
from offsets.gate.redis import RedisKey
from offsets.gate.sources import Launch, StopSource
from offsets.gate.zookeeper import ZooKeeperNode

__all__ = [
    "HBaseCell",
    "HttpEndpoint",
    "KillSocket",
    "Launch",
    "MarkerAppears",
    "MarkerDisappears",
    "RedisKey",
    "StopSource",
    "ZooKeeperNode",
]
