"""Local servers and fault tools, for this project's tests, for the demo and for your own tests."""

from offsets.testing.crashing import crash_at_every_step
from offsets.testing.handlers import Written, run_batch
from offsets.testing.kafka import LocalKafka
from offsets.testing.postgres import LocalPostgres
from offsets.testing.proxy import Proxy

__all__ = ["LocalKafka", "LocalPostgres", "Proxy", "Written", "crash_at_every_step", "run_batch"]
