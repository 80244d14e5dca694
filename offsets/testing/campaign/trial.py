"""One seeded run: its topic, its job, the supervisor that restarts it, and the verdict."""

from __future__ import annotations

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count

from sqlalchemy.exc import SQLAlchemyError

from offsets.batch import Handler
from offsets.errors import OffsetsError
from offsets.jobs import Jobs
from offsets.kafka.cluster import Cluster
from offsets.kafka.settings import KafkaSettings
from offsets.model import new_token
from offsets.stores import open_store
from offsets.testing.campaign.checker import Snapshot, delivery_faults, order_faults, snapshot_faults
from offsets.testing.campaign.driver import GO_ON, RESTART_CODE, drive
from offsets.testing.campaign.feeder import Feeder
from offsets.testing.campaign.schedule import Schedule
from offsets.testing.campaign.servers import Servers
from offsets.testing.forks import Fork
from offsets.testing.probes import ORDERED_SINKS, SQL_SINKS, Probes
from offsets.testing.processes import wait_until
from offsets.testing.proxy import Proxy

PATIENCE = 300
_PARTITIONS = 3
_LOCAL_SPARK = {"spark.master": "local[2]", "spark.ui.enabled": "false"}


class Trial(ExitStack):
    def __init__(self, servers: Servers, schedule: Schedule) -> None:
        super().__init__()
        self.servers, self.schedule, self.name = servers, schedule, f"seed{schedule.seed}_{new_token()[:6]}"
        self.strike = schedule.strikes[0]
        self._feeding: Future[None] | None = None
        self.snapshots: list[Snapshot] = []
        self._last_look = "none"
        self.era = 0
        # Whether the driver is held at a step, and whether a fault explains any way in which it ends.
        self.held = self.excused = False
        self._launches = count(1)
        self._table = next((sink for sink in schedule.sinks if sink in SQL_SINKS), None)

    def set_up(self, handler_for: Callable[[Probes], Handler]) -> None:
        servers, schedule = self.servers, self.schedule
        self.folder = servers.folder / self.name
        self.folder.mkdir()
        self.callback(shutil.rmtree, self.folder)
        self.cluster = Cluster(KafkaSettings(servers.kafka.servers), timeout=30)
        self.callback(self._drop_topics)
        direct, routed = self._store_urls()
        self.probes = Probes(self.name, schedule.sinks, servers.kafka.servers, direct, self.folder)
        self.store = self.enter_context(open_store(direct))
        # Another trial may be killing a broker.
        with servers.one_broker_fault:
            self.cluster.ensure_topic(self.name, _PARTITIONS, {})
            self.store.migrate()
            self.probes.create()
        self.feeder = Feeder(servers.kafka, self.name, _PARTITIONS, schedule.seed)
        self._background = self.enter_context(ThreadPoolExecutor(1))
        spark = None if schedule.engine == "arrow" else _LOCAL_SPARK | {"spark.local.dir": str(self.folder)}
        if spark and schedule.engine == "cluster":
            # One core each, so that a frozen driver leaves room for its rival.
            spark |= servers.standalone.config | {"spark.cores.max": "1"}
        arguments = {"job": self.name, "kafka": servers.kafka.servers, "topics": [self.name], "store": routed}
        # Half of the seeds size their batches by memory. On a cluster they must be large enough to be staged.
        by_memory = schedule.seed % 2 == 0 and schedule.engine != "cluster"
        tuning = {"interval": 0.2, "max_offsets": None if by_memory else 15_000, "max_dead_letters": 1}
        self._work = partial(drive, arguments | tuning, spark, handler_for(self.probes))
        self._direct = direct
        self.launch()

    def _store_urls(self) -> tuple[str, str]:
        """For onlookers, and for the job."""
        match self.schedule.store:
            case "group":
                return (url := f"kafka://{self.servers.kafka.servers}/{self.name}"), url
            case "sqlite":
                return (url := f"sqlite:///{self.folder}/store.db"), url
        self.postgres, pooler = self.enter_context(self.servers.postgres())
        url = self.postgres.create_database(self.name)
        self.callback(self.postgres.drop_database, self.name)
        self.proxy = self.enter_context(Proxy(pooler if self.schedule.store == "pgbouncer" else self.postgres.port))
        return url, self.postgres.url(self.name, self.proxy.port)

    def _drop_topics(self) -> None:
        with suppress(OffsetsError):
            stem = self.name.replace("_", "-")
            names = self.cluster.admin.list_topics(timeout=30).topics
            self.cluster.delete_topics([name for name in names if stem in name.replace("_", "-")])

    def launch(self) -> None:
        self.driver = self.enter_context(Fork(self._work, self.folder / f"driver-{next(self._launches)}.log"))
        self.held = self.excused = False

    def supervise(self) -> bool:
        """Restart a driver that has ended, as any supervisor would. True if it did."""
        if self.servers.interrupted.is_set():
            raise CancelledError
        if (code := self.driver.code) is None:
            return False
        if code != RESTART_CODE and not self.excused:
            raise AssertionError(f"the job ended with code {code}:\n{self.driver.output[-4000:]}")
        self.driver.kill()
        self.launch()
        return True

    def feed(self, records: int) -> None:
        """In the background, once the last share is written."""
        self.wait_for_feeder()
        self._feeding = self._background.submit(self.feeder.feed, records)

    def wait_for_feeder(self) -> None:
        if self._feeding:
            self._feeding.result()

    def keep_feeding(self) -> None:
        """For whoever waits for a batch: makes sure that there is one."""
        if self._feeding is None or self._feeding.done():
            self.feed(100)

    def hold_at(self, step: str) -> None:
        def reached() -> bool:
            with suppress(EOFError, OSError):
                if self.supervise() or self.driver is not armed[0]:
                    armed[0] = self.driver
                    self.driver.line.send(step)
                if self.driver.line.poll(0.3):
                    return bool(self.driver.line.recv())
            self.keep_feeding()
            return False

        armed: list[Fork | None] = [None]
        self.held = wait_until(reached, f"the step {step}", PATIENCE)

    def release(self) -> None:
        if self.held:
            self.held = False
            with suppress(OSError):
                self.driver.line.send(GO_ON)

    def look(self) -> Snapshot | None:
        """None if the store does not answer."""
        try:
            if self._table:
                counted = f"SELECT count(*) FROM {self.probes.place(self._table)} WHERE _partition = p.partition"
                found = self.probes.sql(f"SELECT partition, next_offset, ({counted}) FROM offsets_positions p")
                seen = Snapshot({at: to for at, to, _ in found}, {at: rows for at, _, rows in found}, self.era)
            else:
                states = [each.state for each in self.store.statuses(self.name)]
                seen = Snapshot(
                    {at.partition: to for each in states for at, to in each.positions.items()}, era=self.era
                )
        except (OffsetsError, SQLAlchemyError) as error:
            self._last_look = str(error)
            return None
        self._last_look = str(seen)
        self.snapshots.append(seen)
        return seen

    def wait_for(self, condition: Callable[[Snapshot], object], what: str) -> Snapshot:
        def holds() -> Snapshot | None:
            self.supervise()
            time.sleep(0.1)
            return seen if (seen := self.look()) and condition(seen) else None

        return wait_until(holds, what, PATIENCE)

    def wait_for_a_batch_after(self, before: Snapshot) -> Snapshot:
        def has_moved(now: Snapshot) -> bool:
            self.keep_feeding()
            return sum(now.positions.values()) > sum(before.positions.values())

        return self.wait_for(has_moved, "a batch")

    def drain(self) -> None:
        def at_the_end(seen: Snapshot) -> bool:
            with suppress(OffsetsError):
                ends = self.cluster.ends(self.cluster.describe([self.name])[1], stable=False)
                return seen.positions == {at.partition: end for at, end in ends.items()}
            return False

        self.wait_for(at_the_end, "the lag to drain")

    def describe(self) -> str:
        """For a run that went wrong."""
        try:
            log: object = self.cluster.observe([self.name]).ends
        except OffsetsError as error:
            log = error
        state = f"Last stable offsets: {log}\nLast snapshot: {self._last_look}"
        return f"{state}\nThe last driver, in {self.driver.log.name}:\n{self.driver.output[-3000:]}"

    def verdict(self) -> list[str]:
        self.driver.kill()
        with self.servers.one_broker_fault:
            return list(self._findings())

    def _findings(self) -> Iterator[str]:
        feeder, jobs = self.feeder, Jobs(self._direct)
        for sink in self.schedule.sinks:
            landed = self.probes.read(sink)
            yield from (f"{sink}: {each}" for each in delivery_faults(landed, feeder.committed, feeder.aborted))
            yield from (f"{sink}: {each}" for each in order_faults(landed, feeder.committed) if sink in ORDERED_SINKS)
        letters = [int(each["value"].split()[0]) for each in jobs.dead_letters(self.name)]
        yield from (f"dead letters: {each}" for each in delivery_faults(letters, feeder.garbage, feeder.aborted))
        offsets = defaultdict(list)
        for at, offset in (
            self.probes.sql(f"SELECT _partition, _offset FROM {self.probes.place(self._table)}") if self._table else ()
        ):
            offsets[at].append(offset)
        yield from snapshot_faults(self.snapshots, offsets)
        yield from jobs.verify(self.name)[self.name]
