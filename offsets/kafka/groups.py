"""A consumer group's committed offsets, as Kafka's own tools see them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from offsets.errors import ConfigError, UnavailableError
from offsets.kafka.clients import EXPLICIT_READS, SETTLING_SECONDS, create_client, translate
from offsets.kafka.cluster import Cluster
from offsets.kafka.settings import KafkaSettings
from offsets.model import Partition, Positions, listed
from offsets.patience import patiently

_TIMEOUT, _LONGEST_TIMEOUT = 10, 3600
# A group's coordinator may be moving or loading, and librdkafka's admin calls do not wait for it.
_patiently = patiently(_TIMEOUT)


def as_commits(positions: Positions) -> list[TopicPartition]:
    return [TopicPartition(*source, offset) for source, offset in positions.items()]


class Group:
    def __init__(self, settings: KafkaSettings, name: str) -> None:
        self._settings, self.name = settings, name
        self._cluster: Cluster | None = None

    def offsets(self, of: Collection[Partition] | None = None, stable: bool = False) -> dict[Partition, int]:
        """By default of every partition. Unless `stable`, it waits only briefly for an open transaction."""
        if stable:
            return self._fetch(of, "read_committed", _TIMEOUT)
        with suppress(UnavailableError):
            return self._fetch(of, "read_committed", SETTLING_SECONDS)
        return self._fetch(of, "read_uncommitted", _TIMEOUT)

    def _fetch(self, of: Collection[Partition] | None, isolation: str, seconds: float) -> dict[Partition, int]:
        # Not the admin call: there librdkafka crashes the process if the coordinator has just moved.
        settings = {**EXPLICIT_READS, "group.id": self.name, "isolation.level": isolation, "retry.backoff.ms": 10}
        consumer = create_client(Consumer, self._settings, settings)
        try:
            if of is None:
                topics = consumer.list_topics(timeout=_TIMEOUT).topics
                of = [Partition(name, number) for name, topic in topics.items() for number in topic.partitions]
            wanted = [TopicPartition(*each) for each in of]
            answers = consumer.committed(wanted, seconds) if wanted else []
        except KafkaException as error:
            # A denial comes as a notice, while the call itself only times out.
            notice = consumer.poll(0)
            cause = (notice.error() if notice is not None else None) or error.args[0]
            raise translate(cause, self._settings, f"read the group {self.name}") from None
        finally:
            consumer.close()
        gone = KafkaError.UNKNOWN_TOPIC_OR_PART
        return self._checked([each for each in answers if not each.error or each.error.code() != gone], "read")

    @_patiently
    def commit(self, positions: Positions) -> None:
        wanted = ConsumerGroupTopicPartitions(self.name, as_commits(positions))
        answer = self._ask(AdminClient.alter_consumer_group_offsets, wanted, "commit to")
        self._checked(answer.topic_partitions, "commit to")

    @_patiently
    def refuse_members(self) -> None:
        group = self._ask(AdminClient.describe_consumer_groups, self.name, "describe", KafkaError.GROUP_ID_NOT_FOUND)
        if members := group and [f"{member.client_id} at {member.host}" for member in group.members]:
            raise ConfigError(
                f"The group {self.name} has a live member, {listed(members)}, which commits offsets of its own. "
                "Stop it, or give the job a group to itself."
            )

    @_patiently
    def delete(self) -> None:
        self._ask(AdminClient.delete_consumer_groups, self.name, "delete", KafkaError.GROUP_ID_NOT_FOUND)

    def _ask(self, call: Callable[..., Any], argument: object, doing: str, absent: int = 0) -> Any:
        """The coordinator's answer; None for the error `absent`.

        If a request times out inside librdkafka, it aborts the process once the coordinator is back. So the
        request gets the longest timeout, and one that fails is dropped along with its client.
        """
        cluster, self._cluster = self._cluster or Cluster(self._settings, _TIMEOUT / 2), None
        request = call(cluster.admin, [argument], request_timeout=_LONGEST_TIMEOUT)
        answers = cluster.answers(request, f"{doing} the group {self.name}", absent)
        self._cluster = cluster
        return answers.get(self.name)

    def _checked(self, answers: list[TopicPartition], doing: str) -> dict[Partition, int]:
        for each in answers:
            if each.error:
                raise translate(each.error, self._settings, f"{doing} the group {self.name}")
        return {Partition(each.topic, each.partition): each.offset for each in answers if each.offset >= 0}
