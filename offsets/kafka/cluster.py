"""Log metadata: which topics exist, their ids, and where each partition starts and ends."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AclOperation, AdminClient, ConfigResource, OffsetSpec
from confluent_kafka.cimpl import NewTopic

from offsets.errors import ConfigError, UnavailableError
from offsets.kafka.clients import LOGIN_FAILURES, SETTLING_SECONDS, create_client, translate
from offsets.kafka.settings import KafkaSettings
from offsets.model import Log, Partition, listed

# A pattern never matches Kafka's internal topics, nor those of the group store and the Kafka sink.
_OWN_TOPIC = re.compile(r"__.*|offsets-(markers|[^.]*\.(state|history|dead-letters))")
_NO_TOPIC_ID = "AAAAAAAAAAAAAAAAAAAAAA"
_CONNECTION_TROUBLE = (KafkaError._TRANSPORT, KafkaError._SSL, KafkaError._RESOLVE, *LOGIN_FAILURES)


class TopicAccess(NamedTuple):
    partition_count: int
    # False also if the brokers do not report authorized operations.
    is_writable: bool


class Cluster:
    """Every call raises `UnavailableError` if the brokers do not answer within `timeout` seconds."""

    def __init__(self, settings: KafkaSettings, timeout: float = 10) -> None:
        self.settings = settings
        self._timeout = timeout
        self._trouble: list[KafkaError] = []
        trouble = self._trouble

        # Not a method: a reference cycle would keep the client's threads alive.
        def note(error: KafkaError) -> None:
            if error.code() in _CONNECTION_TROUBLE:
                trouble[:] = [error]

        self.admin = create_client(AdminClient, settings, {"error_cb": note})

    def cluster_id(self) -> str:
        return str(self._description().cluster_id)

    def _description(self) -> Any:
        request = self.admin.describe_cluster(request_timeout=self._timeout)
        return self.answers({"cluster": request}, "describe the cluster")["cluster"]

    def matching(self, pattern: re.Pattern[str]) -> list[str]:
        try:
            names = self.admin.list_topics(timeout=self._timeout).topics
        except KafkaException as error:
            raise translate(error.args[0], self.settings, "list the topics") from None
        return sorted(name for name in names if pattern.fullmatch(name) and not _OWN_TOPIC.fullmatch(name))

    def describe(self, topics: Collection[str]) -> tuple[dict[str, str | None], list[Partition]]:
        """The ids and partitions of those of `topics` that exist."""
        found = self._describe_topics(topics)
        ids = {name: str(topic.topic_id) for name, topic in found.items()}
        partitions = [Partition(name, each.id) for name, topic in found.items() for each in topic.partitions]
        return {name: None if value == _NO_TOPIC_ID else value for name, value in ids.items()}, partitions

    def describe_for_writing(self, topics: Collection[str]) -> dict[str, TopicAccess]:
        """Of those of `topics` that exist."""
        return {
            name: TopicAccess(len(topic.partitions), AclOperation.WRITE in (topic.authorized_operations or ()))
            for name, topic in self._describe_topics(topics, include_authorized_operations=True).items()
        }

    def _describe_topics(self, topics: Collection[str], **options: bool) -> dict[str, Any]:
        if not topics:
            return {}
        requests = self.admin.describe_topics(TopicCollection(list(topics)), request_timeout=self._timeout, **options)
        return self.answers(requests, f"describe {listed(sorted(topics))}", absent=KafkaError.UNKNOWN_TOPIC_OR_PART)

    def observe(self, topics: Collection[str], consumed: Log | None = None) -> Log:
        """`consumed` is a log that was read to its ends. If it has not changed, where it starts is of no interest."""
        topic_ids, partitions = self.describe(topics)
        latest = self._list(partitions, OffsetSpec.latest())
        ends = {each: answer.offset for each, answer in latest.items()}
        epochs = {each: answer.leader_epoch for each, answer in latest.items() if answer.leader_epoch not in (None, -1)}
        # No other cluster has the same topic ids.
        has_ids = topic_ids and all(topic_ids.values())
        if consumed and has_ids and (topic_ids, ends, epochs) == (consumed.topic_ids, consumed.ends, consumed.epochs):
            return consumed
        starts = self.starts(partitions)
        return Log(self.cluster_id(), topic_ids, starts, {at: max(starts[at], ends[at]) for at in ends}, epochs)

    def starts(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OffsetSpec.earliest())

    def ends(self, partitions: Iterable[Partition], stable: bool = True) -> dict[Partition, int]:
        """Last stable offsets, or else high watermarks."""
        return self._offsets(partitions, OffsetSpec.latest(), stable)

    def let_settle(self, source: Partition) -> int:
        """Wait briefly for the transactions that are open now. Returns the end of what can then be read."""
        end, deadline = self.ends([source], stable=False)[source], time.monotonic() + SETTLING_SECONDS
        while (readable := self.ends([source])[source]) < end and time.monotonic() < deadline:
            time.sleep(0.005)
        return readable

    def topic_settings(self, topics: Collection[str], *names: str) -> dict[str, dict[str, str]]:
        """Of the topics whose settings this user may see, without the settings that the brokers lack."""
        if not topics:
            return {}
        requests = self.admin.describe_configs(
            [ConfigResource("topic", each) for each in topics], request_timeout=self._timeout
        )
        found = self.answers(requests, "describe topic settings", KafkaError.TOPIC_AUTHORIZATION_FAILED)
        return {
            topic.name: {name: entries[name].value for name in names if name in entries}
            for topic, entries in found.items()
        }

    def ensure_topic(self, topic: str, partitions: int, settings: dict[str, str]) -> None:
        """Create `topic` if it is missing. Raises if it has a cleanup.policy other than the one in `settings`."""
        if not self.describe([topic])[0]:
            # The broker's default policy may be either.
            self._create_topic(topic, partitions, {"cleanup.policy": "delete", **settings})
        if "cleanup.policy" in settings:
            self._require_cleanup_policy(topic, settings["cleanup.policy"])

    def _require_cleanup_policy(self, topic: str, expected: str) -> None:
        actual = self.topic_settings([topic], "cleanup.policy", "retention.ms", "retention.bytes").get(topic, {})
        unexpected = set(re.findall(r"\w+", actual.get("cleanup.policy", ""))) - {expected}
        if (
            actual.get("retention.ms") == actual.get("retention.bytes") == "-1"
            and "compact" in actual["cleanup.policy"]
        ):
            # With unlimited retention, "compact,delete" only compacts.
            unexpected.discard("delete")
        if unexpected:
            raise ConfigError(
                f"The topic {topic} has cleanup.policy={actual['cleanup.policy']}, under which Kafka would remove "
                f"records that offsets needs. Run: kafka-configs.sh --bootstrap-server {self.settings.brokers} "
                f"--alter --topic {topic} --add-config cleanup.policy={expected}"
            )

    def _create_topic(self, topic: str, partitions: int, settings: dict[str, str]) -> None:
        # The broker's default is often 1, which would lose these records with one disk.
        replicas = min(3, len(self._description().nodes))
        request = self.admin.create_topics(
            [NewTopic(topic, partitions, replicas, config=settings)], request_timeout=self._timeout
        )
        self.answers(request, f"create the topic {topic}", KafkaError.TOPIC_ALREADY_EXISTS)
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with suppress(UnavailableError):
                if len(self.ends(self.describe([topic])[1])) >= partitions:
                    return
            time.sleep(0.02)
        raise UnavailableError(f"The new topic {topic} has no leader yet. Check the brokers.")

    def delete_topics(self, topics: list[str]) -> None:
        request = self.admin.delete_topics(topics, request_timeout=self._timeout)
        self.answers(request, "delete topics", KafkaError.UNKNOWN_TOPIC_OR_PART)

    def offsets_at(self, moment: datetime, log: Log) -> dict[Partition, int]:
        """In each partition, the first offset stamped `moment` or later; if there is none, the end."""
        found = self._offsets(log.ends, OffsetSpec.for_timestamp(max(0, round(moment.timestamp() * 1000))))
        return {each: end if found[each] < 0 else min(found[each], end) for each, end in log.ends.items()}

    def _offsets(self, partitions: Iterable[Partition], which: OffsetSpec, stable: bool = True) -> dict[Partition, int]:
        return {each: answer.offset for each, answer in self._list(partitions, which, stable).items()}

    def _list(self, partitions: Iterable[Partition], which: OffsetSpec, stable: bool = True) -> dict[Partition, Any]:
        if not (partitions := list(partitions)):
            return {}
        try:
            return self._ask_leaders(partitions, which, stable)
        except UnavailableError:
            # Until it sees the topics described, librdkafka would go on sending a leader epoch that has ended.
            self.describe({each.topic for each in partitions})
            return self._ask_leaders(partitions, which, stable)

    def _ask_leaders(self, partitions: list[Partition], which: OffsetSpec, stable: bool) -> dict[Partition, Any]:
        isolation = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        wanted = {TopicPartition(*each): which for each in partitions}
        requests = self.admin.list_offsets(wanted, isolation_level=isolation, request_timeout=self._timeout)
        found = self.answers(requests, "list offsets")
        # With a leader down, librdkafka can give its mark for "invalid" and no error. A search by time may give -1.
        least = -1 if hasattr(which, "timestamp") else 0
        if leaderless := [Partition(at.topic, at.partition) for at, answer in found.items() if answer.offset < least]:
            raise UnavailableError(f"Kafka at {self.settings.brokers} has no leader for {listed(leaderless)}.")
        return {Partition(each.topic, each.partition): answer for each, answer in found.items()}

    def answers(self, requests: Mapping[Any, Future[Any]], doing: str, absent: int = 0) -> dict[Any, Any]:
        """The results of admin requests, without those that failed with the code `absent`."""
        deadline = time.monotonic() + 2 * self._timeout
        self.admin.poll(0)
        self._trouble.clear()
        results = {}
        for key, request in requests.items():
            while not request.done() and not wait([request], timeout=0.05).done:
                self.admin.poll(0)
                if self._trouble and self._trouble[0].code() in LOGIN_FAILURES:
                    raise translate(self._trouble[0], self.settings, doing)
                if time.monotonic() > deadline:
                    raise UnavailableError(f"Kafka at {self.settings.brokers} did not answer. Check the brokers.")
            try:
                results[key] = request.result()
            except KafkaException as error:
                if error.args[0].code() != absent:
                    # A bare "timed out" hides why no connection was made.
                    timed_out = error.args[0].code() == KafkaError._TIMED_OUT and self._trouble
                    raise translate(self._trouble[0] if timed_out else error.args[0], self.settings, doing) from None
        return results
