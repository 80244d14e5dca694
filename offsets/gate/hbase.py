"""Stop when an HBase cell is set. It uses HBase's own client, in Spark's JVM."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from offsets.errors import ConfigError
from offsets.gate.sources import Launch, StopSource

CLIENT_PACKAGE = "org.apache.hbase:hbase-shaded-client:2.6.4-hadoop3"
_NOT_A_REQUEST = (b"", b"0", b"\0", b"false")
_IMPATIENT = {
    "hbase.client.retries.number": "1",
    "hbase.client.operation.timeout": "5000",
    "hbase.rpc.timeout": "5000",
    "zookeeper.recovery.retry": "0",
}


class HBaseCell(StopSource):
    """Stops once the cell holds anything but 0 or false, then deletes it. `column` is family:qualifier."""

    def __init__(self, zookeeper: str, table: str, row: str, column: str) -> None:
        family, colon, qualifier = column.partition(":")
        if not family or not colon:
            raise ConfigError(f"An HBase column is written family:qualifier, not {column!r}.")
        self._zookeeper, self._table_name, self._row = zookeeper, table, row.encode()
        self._column = family.encode(), qualifier.encode()
        self.name = f"HBase cell {table}/{row}/{column}"

    def open(self, launch: Launch) -> None:
        if launch.spark is None:
            raise ConfigError("HBaseCell needs the Spark engine. On Arrow, use another way to stop.")
        self._hbase = launch.spark._jvm.org.apache.hadoop.hbase
        try:
            self._settings = self._hbase.HBaseConfiguration.create()
        except TypeError:
            raise ConfigError(
                f"Spark's JVM has no HBase client. Add {CLIENT_PACKAGE} with spark_session(packages=...) "
                "or spark-submit --packages."
            ) from None
        for name, value in {"hbase.zookeeper.quorum": self._zookeeper, **_IMPATIENT}.items():
            self._settings.set(name, value)
        self._connection: Any = None

    def requested(self) -> bool:
        found = self._table().get(self._hbase.client.Get(self._row).addColumn(*self._column))
        return bytes(found.getValue(*self._column) or b"").strip().lower() not in _NOT_A_REQUEST

    def use_up(self) -> None:
        self._table().delete(self._hbase.client.Delete(self._row).addColumns(*self._column))

    def close(self) -> None:
        with suppress(Exception):
            self._connection.close()

    def _table(self) -> Any:
        self._connection = self._connection or self._hbase.client.ConnectionFactory.createConnection(self._settings)
        return self._connection.getTable(self._hbase.TableName.valueOf(self._table_name))
