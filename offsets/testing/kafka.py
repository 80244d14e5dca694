"""Real Kafka brokers on loopback, run from Apache's jars."""

from __future__ import annotations

import base64
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from confluent_kafka import KafkaError, Message, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from offsets.errors import OffsetsError, UnavailableError
from offsets.java import java_command
from offsets.kafka.cluster import Cluster
from offsets.kafka.groups import Group
from offsets.kafka.settings import KafkaSettings
from offsets.model import Partition
from offsets.testing.jars import fetch_jars
from offsets.testing.ports import free_port
from offsets.testing.processes import Child, wait_until

KAFKA_VERSION = "4.4.0"
_WARM_UP_ID = "offsets-warm-up"


class LocalKafka:
    """Use as a context manager.

    `listeners` maps more listener names to security protocols; `addresses` tells where each listens.
    `settings` are broker properties.
    """

    def __init__(
        self,
        directory: Path,
        *,
        listeners: Mapping[str, str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.directory = directory
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in protocols}
        self.servers = self.addresses["PLAINTEXT"]
        self._settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join(f"{name}://{address}" for name, address in self.addresses.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, kind in protocols.items()),
            "inter.broker.listener.name": "PLAINTEXT",
            "log.dirs": directory / "data",
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            # A killed broker may register again only once its session has expired.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
            **(settings or {}),
        }
        self.broker: Child | None = None
        self._cluster_id = base64.b32encode(uuid.uuid4().bytes).decode()[:21] + "A"

    def start(self) -> None:
        """Start the broker, on the same data and ports if it ran before."""
        properties = self.directory / "server.properties"
        if not properties.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            properties.write_text("".join(f"{key}={value}\n" for key, value in self._settings.items()))
            with self._java("kafka.tools.StorageTool", "format", "-t", self._cluster_id, "-c", properties) as tool:
                if tool.wait():
                    raise OffsetsError(f"Kafka could not start. It needs Java 17 or later.\n{tool.output}")
        self.broker = self._java("kafka.Kafka", properties)
        self.broker.wait_for_output("Kafka Server started")

    def kill(self) -> None:
        self.__dict__.pop("admin", None)
        if self.broker:
            self.broker.kill()

    def __enter__(self) -> LocalKafka:
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _java(self, main_class: str, *arguments: object) -> Child:
        java = java_command()
        jars = fetch_jars("Kafka", f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36")
        command = [java, "-Xmx1g", "-XX:+UseSerialGC", "-cp", jars / "*", main_class, *arguments]
        return Child(command, self.directory / f"{main_class}.log")

    @cached_property
    def admin(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self.servers, "log_level": 0})

    def create_topic(self, topic: str, partitions: int = 1, config: Mapping[str, str] | None = None) -> None:
        self.admin.create_topics([NewTopic(topic, partitions, config=dict(config or {}))])[topic].result()
        self.wait_for_leaders(topic, partitions)

    def wait_for_leaders(self, topic: str, partitions: int) -> None:
        cluster = Cluster(KafkaSettings(self.servers), timeout=2)

        def all_answer() -> bool:
            try:
                return len(cluster.observe([topic]).ends) == partitions
            except UnavailableError:
                return False

        wait_until(all_answer, f"the partitions of {topic}")

    def wait_for_coordinators(self) -> None:
        """A broker loads its group and transaction coordinators on first use, and rejects requests meanwhile."""
        group = Group(KafkaSettings(self.servers), _WARM_UP_ID)

        def has_group_coordinator() -> bool:
            try:
                group.offsets([Partition(_WARM_UP_ID, 0)], stable=True)
            except UnavailableError:
                return False
            return True

        wait_until(has_group_coordinator, "the group coordinator")
        self.producer({"transactional.id": _WARM_UP_ID}).init_transactions(60)

    def is_in_sync(self) -> bool:
        """Whether every replica in the cluster is."""
        topics = self.admin.list_topics(timeout=60).topics.values()
        return all(len(each.isrs) == len(each.replicas) for topic in topics for each in topic.partitions.values())

    def producer(self, settings: Mapping[str, object] | None = None) -> Producer:
        defaults: dict[str, object] = {"bootstrap.servers": self.servers, "retry.backoff.ms": 5}
        # One request at a time keeps the order; idempotence would wait half a second for its producer id.
        defaults |= {"max.in.flight": 1}
        return Producer({**defaults, "log_level": 0, **(settings or {})})

    def produce(
        self,
        topic: str,
        values: Iterable[bytes | None],
        partitions: Iterable[int] = (0,),
        settings: Mapping[str, object] | None = None,
    ) -> None:
        """Write `values` to `partitions` in turn. Returns once every one is acknowledged."""
        failures: list[KafkaError | None] = []

        def report(error: KafkaError | None, _: Message) -> None:
            failures.append(error)

        reporting = {"on_delivery": report, "delivery.report.only.error": True}
        producer, turns = self.producer({**reporting, **(settings or {})}), list(partitions)
        for index, value in enumerate(values):
            while True:
                try:
                    producer.produce(topic, value, partition=turns[index % len(turns)])
                    break
                except BufferError:
                    producer.poll(0.01)
        producer.flush()
        if failures:
            raise OffsetsError(f"Kafka refused {len(failures)} records for {topic}: {failures[0]}")


@contextmanager
def three_brokers(directory: Path, settings: Mapping[str, object] | None = None) -> Iterator[list[LocalKafka]]:
    """One cluster that survives the loss of any broker. The `servers` of each name all three."""
    replicated = {
        **dict.fromkeys(
            (f"{kind}.replication.factor" for kind in ("default", "offsets.topic", "transaction.state.log")), 3
        ),
        **dict.fromkeys(("min.insync.replicas", "transaction.state.log.min.isr"), 2),
    }
    nodes = [
        LocalKafka(directory / str(node), settings={"node.id": node, **replicated, **(settings or {})})
        for node in range(3)
    ]
    voters = ",".join(f"{number}@{node.addresses['CONTROLLER']}" for number, node in enumerate(nodes))
    with ExitStack() as stack:
        for node in nodes:
            node._settings["controller.quorum.voters"], node._cluster_id = voters, nodes[0]._cluster_id
            node.servers = ",".join(each.addresses["PLAINTEXT"] for each in nodes)
            stack.callback(node.kill)
        with ThreadPoolExecutor(3) as together:
            list(together.map(LocalKafka.start, nodes))
        yield nodes
