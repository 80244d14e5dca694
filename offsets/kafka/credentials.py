"""Keeps the credentials of one cluster from being sent to the brokers of another."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from offsets.errors import ConfigError
from offsets.kafka.settings import KafkaSettings
from offsets.model import Origin

_BROKERS_SETTING = re.compile(r"(kafka\.)?(bootstrap\.servers|metadata\.broker\.list)")
_CREDENTIAL_SETTING = re.compile(r"sasl\.|ssl[._](key|certificate)|oauth_cb")


def has_brokers(kafka: Mapping[str, Any]) -> bool:
    return any(map(_BROKERS_SETTING.fullmatch, kafka))


def resolve_settings(kafka: Mapping[str, Any], job_brokers: str, store_origins: Iterable[Origin]) -> KafkaSettings:
    """An operator's `kafka` settings, for the brokers that they name, or else for `job_brokers`.

    `store_origins` are those of every job in the store. Credentials that name no brokers can be attributed
    to a cluster only if these jobs all use the same one.
    """
    if has_brokers(kafka):
        return KafkaSettings(kafka)
    settings = KafkaSettings({**kafka, "bootstrap.servers": job_brokers})
    if _has_credentials(settings):
        clusters = {origin.cluster_id or origin.brokers for origin in store_origins if origin.brokers}
        if len(clusters) > 1:
            raise ConfigError(
                f"The jobs of this store use {len(clusters)} Kafka clusters and the credentials name none, so they "
                f"were not sent to {job_brokers}. Add bootstrap.servers to the client settings, or --bootstrap-server."
            )
    return settings


def redirect_settings(settings: KafkaSettings, store_brokers: str) -> KafkaSettings:
    """`settings` for the brokers of a group store. With credentials, the two must share a broker address."""
    if _has_credentials(settings) and _parse_addresses(settings.brokers).isdisjoint(_parse_addresses(store_brokers)):
        raise ConfigError(
            f"The credentials are for {settings.brokers}, so they were not sent to the store at {store_brokers}. "
            "A group store is on the cluster that its job reads: name the same brokers in both."
        )
    return settings.at(store_brokers)


def _has_credentials(settings: KafkaSettings) -> bool:
    return any(map(_CREDENTIAL_SETTING.match, settings.for_librdkafka()))


def _parse_addresses(brokers: str) -> set[str]:
    """Each host:port, without the protocol prefix that Kafka's clients allow."""
    return {address.rpartition("://")[2] for address in brokers.lower().replace(",", " ").split()}
