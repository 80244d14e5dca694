"""The faults. Each raises unless it can see that it took effect, and heals what it broke."""

from __future__ import annotations

import random
import signal
import time
from collections.abc import Callable
from itertools import count

import psutil
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from confluent_kafka.cimpl import NewPartitions

from offsets.kafka.journal import Journal
from offsets.testing.campaign.driver import RESTART_CODE
from offsets.testing.campaign.trial import PATIENCE, Trial
from offsets.testing.clusters import descendants
from offsets.testing.processes import has_ended, refuse_writes, wait_until

_FREEZE_SECONDS = 0.5
_COMPACTING = {"cleanup.policy": "compact", "segment.ms": "200", "min.cleanable.dirty.ratio": "0"}


def _require(holds: object, what: str) -> None:
    if not holds:
        raise AssertionError(f"the fault did not fire: {what}")


def _freeze(process: psutil.Process) -> None:
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the process to freeze")


class Nemesis:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._chance = trial, random.Random(trial.schedule.seed)

    def driver_killed(self) -> None:
        self._end_driver(lambda: self._trial.driver.signal(signal.SIGKILL), -signal.SIGKILL)

    def driver_terminated(self) -> None:
        self._end_driver(lambda: self._trial.driver.signal(signal.SIGTERM), 0)

    def driver_frozen(self) -> None:
        self._freeze_awhile(psutil.Process(self._trial.driver.pid))

    def driver_disk_full(self) -> None:
        refuse_writes(self._trial.driver.pid)
        self._until_the_job_fails()

    def rival(self) -> None:
        trial, old = self._trial, self._trial.driver
        # Under SQLite a frozen writer blocks the takeover, so there the old run is merely overtaken.
        if frozen := trial.schedule.store != "sqlite":
            _freeze(psutil.Process(old.pid))
        trial.release()
        trial.launch()
        if frozen:
            trial.hold_at("committed")
            trial.release()
            old.signal(signal.SIGCONT)
        trial.wait_for(lambda _: old.code is not None, "the old run to end")
        _require(old.code == RESTART_CODE and "FencedError" in old.output, f"it was not fenced: {old.output[-3000:]}")
        old.kill()

    def jvm_killed(self) -> None:
        self._end_driver(self._jvm().kill, 1)

    def jvm_terminated(self) -> None:
        self._end_driver(self._jvm().terminate, 0)

    def jvm_frozen(self) -> None:
        self._freeze_awhile(self._jvm())

    def executor_killed(self) -> None:
        self._end_executor(signal.SIGKILL)

    def executor_terminated(self) -> None:
        self._end_executor(signal.SIGTERM)

    def executor_frozen(self) -> None:
        self._freeze_awhile(self._executor())

    def broker_killed(self) -> None:
        self._restart_broker(signal.SIGKILL)

    def broker_restarted(self) -> None:
        self._restart_broker(signal.SIGTERM)

    def broker_frozen(self) -> None:
        with self._trial.servers.one_broker_fault:
            broker = self._chance.choice(self._trial.servers.brokers).broker
            assert broker is not None
            self._freeze_awhile(psutil.Process(broker.process.pid))

    def new_partitions(self) -> None:
        trial = self._trial
        with trial.servers.one_broker_fault:
            request = trial.cluster.admin.create_partitions([NewPartitions(trial.name, trial.feeder.partitions + 2)])
            trial.cluster.answers(request, "add partitions")
            trial.servers.kafka.wait_for_leaders(trial.name, trial.feeder.partitions + 2)
        trial.feeder.partitions += 2

    def compaction(self) -> None:
        """Until the cleaner has left gaps in what the job has yet to read."""
        trial, cluster = self._trial, self._trial.cluster
        trial.wait_for_feeder()
        entries = [ConfigEntry(*each, incremental_operation=AlterConfigOpType.SET) for each in _COMPACTING.items()]
        with trial.servers.one_broker_fault:
            change = ConfigResource("topic", trial.name, incremental_configs=entries)
            cluster.answers(cluster.admin.incremental_alter_configs([change]), "turn compaction on")
            with Journal(cluster, trial.name, 0) as log:
                first = log.end(settled=True)
        producer = trial.servers.kafka.producer()

        def has_gap() -> bool:
            producer.produce(trial.name, None, b"superseded", 0)
            producer.flush()
            time.sleep(0.25)
            with trial.servers.one_broker_fault, Journal(cluster, trial.name, 0, first) as log:
                return sum(1 for _ in log.messages(log.end(settled=True))) < next(sent)

        # The newest may not be visible yet.
        sent = count(0)
        wait_until(has_gap, "compaction", PATIENCE)

    def postgres_crashed(self) -> None:
        self._restart_postgres(self._trial.postgres.crash)

    def postgres_restarted(self) -> None:
        self._restart_postgres(self._trial.postgres.stop)

    def postgres_disk_full(self) -> None:
        postgres = self._trial.postgres
        server = psutil.Process(postgres.server.process.pid)
        refuse_writes(server.pid)
        self._until_the_job_fails(lambda: has_ended(server))
        postgres.crash()
        postgres.start()

    def failover(self) -> None:
        trial = self._trial
        trial.postgres.make_replica()
        replicated = trial.wait_for(lambda _: True, "the store")
        trial.release()
        ahead = trial.wait_for_a_batch_after(replicated)
        _freeze(driver := psutil.Process(trial.driver.pid))
        trial.postgres.fail_over()
        trial.era += 1
        behind = trial.wait_for(lambda _: True, "the replica")
        driver.resume()
        _require(sum(behind.positions.values()) < sum(ahead.positions.values()), "the replica was not behind")

    def connection_cut(self) -> None:
        wait_until(self._trial.proxy.cut, "a connection to cut")

    def connection_frozen(self) -> None:
        trial = self._trial
        trial.proxy.freeze()
        trial.release()
        wait_until(lambda: trial.proxy.holding, "a request to be held up")
        time.sleep(_FREEZE_SECONDS)
        trial.proxy.thaw()

    def commit_reply_dropped(self) -> None:
        proxy, before = self._trial.proxy, self._trial.proxy.replies_dropped
        proxy.drop_reply_to(b"COMMIT")
        self._trial.release()
        self._trial.wait_for(lambda _: proxy.replies_dropped > before, "a reply to COMMIT")

    def _end_driver(self, strike: Callable[[], object], code: int) -> None:
        trial, driver = self._trial, self._trial.driver
        strike()
        trial.release()
        _require(driver.wait() in (code, RESTART_CODE), f"the job ended with {driver.code}:\n{driver.output[-3000:]}")
        driver.kill()
        trial.launch()

    def _until_the_job_fails(self, or_else: Callable[[], bool] = lambda: False) -> None:
        trial = self._trial
        trial.excused = True
        trial.release()

        def has_failed() -> bool:
            trial.keep_feeding()
            return bool(trial.driver.code) or or_else()

        wait_until(has_failed, "a write to fail", PATIENCE)

    def _freeze_awhile(self, process: psutil.Process) -> None:
        _freeze(process)
        self._trial.release()
        time.sleep(_FREEZE_SECONDS)
        process.resume()

    def _jvm(self) -> psutil.Process:
        return descendants(self._trial.driver.pid, "org.apache.spark.deploy.SparkSubmit")[0]

    def _executor(self) -> psutil.Process:
        return self._chance.choice(wait_until(self._trial.servers.standalone.executors, "an executor"))

    def _end_executor(self, number: signal.Signals) -> None:
        executor = self._executor()
        self._trial.release()
        executor.send_signal(number)
        wait_until(lambda: has_ended(executor), "the executor to end")

    def _restart_broker(self, number: signal.Signals) -> None:
        trial = self._trial
        with trial.servers.one_broker_fault:
            node = self._chance.choice(trial.servers.brokers)
            assert node.broker is not None
            node.broker.process.send_signal(number)
            _require(node.broker.wait() in (-number, 128 + number), "the broker ended in another way")
            if len(trial.strike.faults) == 1:
                trial.release()
            node.kill()
            node.start()
            wait_until(node.is_in_sync, "the broker to catch up", PATIENCE)

    def _restart_postgres(self, end: Callable[[], None]) -> None:
        end()
        self._trial.postgres.start()
        crashed = "automatic recovery" in self._trial.postgres.server.output
        _require(crashed == (end == self._trial.postgres.crash), "Postgres went down in another way")
