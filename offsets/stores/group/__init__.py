"""The store in Kafka itself: positions in a consumer group, and the rest in three topics."""

from offsets.stores.group.store import GroupStore

__all__ = ["GroupStore"]
