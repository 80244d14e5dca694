"""Creates librdkafka clients, and turns their errors into ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException

from offsets.errors import ConfigError, OffsetsError, UnavailableError
from offsets.kafka.settings import KafkaSettings

Client = TypeVar("Client")

LOGIN_FAILURES = (KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED)
DENIALS = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
)
# Kafka confirms a commit before readers can see it. Those who only look wait this long for it to show, and no
# longer, since a run that was killed leaves its transaction open.
SETTLING_SECONDS = 2
# For a consumer that is given its offsets and never commits.
EXPLICIT_READS = {
    "group.id": "offsets",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
}


def create_client(
    kind: Callable[[dict[str, Any]], Client], settings: KafkaSettings, defaults: Mapping[str, Any]
) -> Client:
    try:
        return kind(settings.for_librdkafka({"reconnect.backoff.max.ms": 1000, **defaults}))
    except (KafkaException, TypeError, ValueError) as error:
        cause = error.args[0].str() if isinstance(error, KafkaException) else str(error)
        raise ConfigError(
            f"A Kafka setting was refused: {settings.scrub(cause)}. Correct it; a setting that only Spark's "
            "client knows goes in reader_options, with the prefix 'kafka.'."
        ) from None


def translate(error: KafkaError, settings: KafkaSettings, doing: str) -> OffsetsError:
    cause = settings.scrub(error.str())
    if error.code() in LOGIN_FAILURES:
        return ConfigError(
            f"Kafka at {settings.brokers} refused the login: {cause}. "
            "Check sasl.mechanism, the user name and the password."
        )
    if error.code() in DENIALS:
        return ConfigError(f"Kafka denied the right to {doing}: {cause}. Grant the missing ACL to this user.")
    return UnavailableError(
        f"Could not {doing} on Kafka at {settings.brokers}: {cause}. "
        "Check that the brokers are up, and that the address and security.protocol are right."
    )
