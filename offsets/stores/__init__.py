"""A store keeps each job's positions, its ledger and who may write them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import unquote

from offsets.collector import collector_paused
from offsets.errors import ConfigError
from offsets.kafka.settings import KafkaSettings
from offsets.stores.contract import Lease, Store, Transaction
from offsets.stores.group import GroupStore

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine

StoreArgument: TypeAlias = "str | URL | Engine | Store | None"

__all__ = ["GroupStore", "Lease", "Store", "StoreArgument", "Transaction", "migrate", "open_store"]


def open_store(store: StoreArgument, kafka: Mapping[str, Any] | None = None) -> Store:
    """`kafka` adds client settings to a group store."""
    opened = _named(store)
    if kafka and isinstance(opened, GroupStore):
        opened.use_kafka(KafkaSettings({"bootstrap.servers": opened.brokers, **kafka}))
    return opened


def _named(store: StoreArgument) -> Store:
    """The store that an argument names. Nothing is contacted yet."""
    if not (store := store or os.environ.get("OFFSETS_STORE") or _read_store_file()):
        raise ConfigError(
            "No store is named. Pass one (store= in Python, --store on the command line) or set OFFSETS_STORE, "
            "for example to postgresql://user@host/database or sqlite:///offsets.db."
        )
    if isinstance(store, Store):
        return store
    if isinstance(store, str) and store.startswith("kafka://"):
        servers, _, group = store.removeprefix("kafka://").partition("/")
        return GroupStore(unquote(group), kafka=servers)
    # Importing SQLAlchemy makes many objects and no garbage.
    with collector_paused():
        from offsets.stores.sql import SqlStore

        return SqlStore(store)


def _read_store_file() -> str | None:
    """The URL in the file that $OFFSETS_STORE_FILE names, for schedulers that display a job's environment."""
    if not (path := os.environ.get("OFFSETS_STORE_FILE")):
        return None
    try:
        return Path(path).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"Cannot read {path}, which OFFSETS_STORE_FILE names: {type(error).__name__}. Check the file."
        ) from None


def migrate(store: StoreArgument = None) -> None:
    """Create the store's tables or bring them up to date. Safe to repeat, and to run twice at once."""
    with open_store(store) as opened:
        opened.migrate()
