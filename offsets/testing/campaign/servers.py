"""The servers of a campaign. Trials share the brokers; each has a Postgres to itself while it runs."""

from __future__ import annotations

import queue
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from offsets.testing.clusters import Standalone, standalone_cluster
from offsets.testing.kafka import three_brokers
from offsets.testing.postgres import LocalPostgres

_QUICK_BROKERS = {
    "log.cleaner.backoff.ms": 200,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.segment.delete.delay.ms": 1000,
    "log.index.size.max.bytes": 64 << 10,
    "replica.lag.time.max.ms": 5000,
}


class Servers(ExitStack):
    def __enter__(self) -> Servers:
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="offsets-campaign-")))
            self.brokers = stack.enter_context(three_brokers(self.folder / "kafka", _QUICK_BROKERS))
            self.push(stack.pop_all())
        self.kafka = self.brokers[0]
        # The cluster survives the loss of one broker at a time.
        self.one_broker_fault = threading.Lock()
        self.interrupted = threading.Event()
        self._idle: queue.SimpleQueue[tuple[LocalPostgres, int]] = queue.SimpleQueue()
        return self

    @cached_property
    def standalone(self) -> Standalone:
        return self.enter_context(standalone_cluster(self.folder))

    @contextmanager
    def postgres(self) -> Iterator[tuple[LocalPostgres, int]]:
        """A server, and the port of its PgBouncer. After a failed trial it is not used again."""
        try:
            lent = self._idle.get_nowait()
        except queue.Empty:
            server = self.enter_context(LocalPostgres(max_wal_size="64MB", min_wal_size="32MB"))
            lent = server, server.start_pgbouncer(pool_size=4)
        yield lent
        self._idle.put(lent)
