"""Kafka output. As a replayable sink it commits with a marker in a compacted topic, which never expires."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import is_text
from offsets.errors import BatchError, ConfigError, FencedError, OffsetsError, UnavailableError
from offsets.kafka.cluster import Cluster
from offsets.kafka.columns import HEADERS
from offsets.kafka.journal import COMPACTED, Journal
from offsets.kafka.producer import Transactor
from offsets.model import listed
from offsets.sinks.conversion import IncompatibleTypeError, cast_columns, cast_nested, convert_column
from offsets.sinks.frames import refused_row
from offsets.sinks.markers import BatchKey, Commit, Marker
from offsets.sinks.messages import Messages
from offsets.sinks.replayable import Replayable
from offsets.stores import Lease

MARKER_TOPIC = "offsets-markers"
_MESSAGE_SCHEMA = pa.schema(
    {"topic": pa.string(), "value": pa.binary(), "key": pa.binary(), "partition": pa.int32(), "headers": HEADERS.type}
)
_COORDINATES = ("topic", "partition", "offset")
_TOPIC_NAME = r"^[A-Za-z0-9._-]{1,249}$"


def as_messages(rows: pa.Table, topic: str | None) -> pa.Table:
    """`rows` with the columns of Spark's Kafka sink in fixed types, and `timestamp` in milliseconds."""
    columns = {name: rows[name] for name in rows.column_names}
    if topic is not None:
        if not isinstance(topic, str) or not re.fullmatch(_TOPIC_NAME, topic):
            raise ConfigError(f"The topic of produce must be a valid topic name, not {topic!r}.")
        # To name a refused record. Without the argument, the column topic is the destination and not the source.
        if set(_COORDINATES) <= columns.keys():
            columns = {f"_{name}": columns[name] for name in _COORDINATES} | columns
        columns["topic"] = pa.repeat(topic, len(rows))
    if missing := [name for name in ("topic", "value") if name not in columns]:
        raise ConfigError(
            f"produce needs the column {listed(missing)} in the frame; a topic may be an argument instead."
        )
    kept = (*_MESSAGE_SCHEMA.names, "timestamp", *(f"_{name}" for name in _COORDINATES))
    messages = pa.table({name: values for name, values in columns.items() if name in kept})
    for name in {"key", "value"} & columns.keys():
        data_type = columns[name].type
        if not (is_text(data_type) or data_type in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())):
            raise ConfigError(f"produce cannot use the column {name}, a {data_type}: it must be text or binary.")
    messages = cast_columns(messages, _MESSAGE_SCHEMA, "a Kafka message")
    if "timestamp" in columns:
        requirement = "is not a whole, non-zero number of milliseconds"
        timestamps = convert_column(messages, "timestamp", _convert_to_milliseconds, requirement)
        messages = messages.drop_columns("timestamp").append_column("timestamp", timestamps)
    if "headers" in columns:
        convert_column(messages, "headers", _require_header_keys, "has a header with no key")
    if topic is None:
        is_valid = pc.match_substring_regex(messages["topic"], _TOPIC_NAME).fill_null(False)
        if (row := pc.index(is_valid, False).as_py()) >= 0:
            raise refused_row(messages, row, "has no topic to go to: its topic is null or not a valid name")
    return messages


def _convert_to_milliseconds(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        # Kafka's precision.
        values = values.cast(options=pc.CastOptions(pa.timestamp("ms", "UTC"), allow_time_truncate=True))
        values = values.cast(pa.int64())
    try:
        milliseconds = cast_nested(values, pa.int64())
    except IncompatibleTypeError:
        raise ConfigError(f"produce cannot use the column timestamp, a {values.type}. Convert it.") from None
    if pc.any(pc.equal(milliseconds, 0)).as_py():
        raise ValueError("librdkafka would replace 0 with the current time")
    return milliseconds


def _require_header_keys(headers: pa.Array) -> pa.Array:
    if headers.flatten().flatten()[0].null_count:
        raise ValueError("a header needs a key")
    return headers


class TopicOptions(NamedTuple):
    cluster: Cluster
    # The number of distinct `kafka` settings with which the batch writes to this cluster.
    client_count: int


class _ClientMarker(NamedTuple):
    marker: Marker
    client_index: int
    client_count: int


class TopicSink(Replayable):
    """One client of a cluster, with a marker and a transactional id of its own.

    Clients are numbered in the order of a batch's calls, since their settings may change between runs.
    """

    holds_transaction = True
    _options: TopicOptions

    def __init__(self, name: str, lease: Lease, generation: str, client_index: int) -> None:
        super().__init__(name, lease, generation)
        self._client_index, self._suffix = client_index, f".{client_index}" if client_index else ""
        self._transactor: Transactor | None = None
        self._markers: dict[str, _ClientMarker] = {}

    def set_options(self, options: TopicOptions) -> None:
        if self._transactor and options.cluster is not self._options.cluster:
            self.close()
        super().set_options(options)

    def read_markers(self) -> list[Marker]:
        if self._transactor is None:
            cluster = self._options.cluster
            cluster.ensure_topic(MARKER_TOPIC, 1, COMPACTED)
            # A fenced run must not take the transactional id from the run that replaced it.
            self._lease.check()
            # From here on no earlier run can commit, so the marker changes only through this one.
            transactor = Transactor(cluster.settings, f"offsets-{self._root_writer}{self._suffix}", MARKER_TOPIC)
            self._lease.check()
            with Journal(cluster, MARKER_TOPIC, 0) as journal:
                self._markers = dict(self._parse_markers(journal.read(settled=True)))
            self._transactor = transactor
        return [stored.marker for stored in self._markers.values()]

    def _parse_markers(self, values: dict[str, Any]) -> Iterator[tuple[str, _ClientMarker]]:
        for key, value in values.items():
            if value and (match := re.fullmatch(rf"({re.escape(self._root_writer)}[0-9a-f]*)(?:\.(\d+))?", key)):
                batch_key = BatchKey(match[1].rpartition("-")[2], value["number"], value["digest"])
                marker = Marker.from_details(batch_key, value)
                yield key, _ClientMarker(marker, int(match[2] or 0), value.get("client_count", 1))

    def is_published(self, commit: Commit, markers: list[Marker]) -> bool:
        published = [stored for stored in self._markers.values() if stored.marker.key == commit.marker.key]
        if not published:
            return False
        if len(published) == published[0].client_count:
            return True
        if published[0].client_count != self._options.client_count:
            raise BatchError(
                f"Batch {commit.plan.number} is partly published to {self.name}, with {published[0].client_count} "
                f"distinct kafka settings; the handler now uses {self._options.client_count}. Restore the earlier "
                "produce calls until the batch has committed."
            )
        return self._client_index in (stored.client_index for stored in published)

    def prepare(self, commit: Commit, parts: list[pa.Table]) -> None:
        """Only the brokers know all that they refuse, so the messages are sent now and committed later."""
        messages = Messages(self._options.cluster, parts)
        with self._use_transactor() as transactor:
            transactor.begin_transaction()
            messages.send(transactor)

    def prepare_marker(self, commit: Commit, empty_frame: pa.Table) -> bool:
        self.prepare(commit, [])
        return True

    def _publish(self, commit: Commit) -> bool:
        key = f"{self._writer}{self._suffix}"
        with self._use_transactor() as transactor:
            self._send_marker(transactor, key, commit.marker)
            transactor.commit_transaction()
        self._markers[key] = _ClientMarker(commit.marker, self._client_index, self._options.client_count)
        return True

    def _send_marker(self, transactor: Transactor, key: str, marker: Marker) -> None:
        value = {"number": marker.key.number, "digest": marker.key.digest, "client_count": self._options.client_count}
        transactor.send_json(MARKER_TOPIC, 0, key, value | marker.encode_details())

    @contextmanager
    def _use_transactor(self) -> Iterator[Transactor]:
        transactor = self._transactor
        assert transactor is not None
        try:
            with transactor.abort_on_error():
                yield transactor
        except FencedError:
            self._lease.check()
            if transactor.has_timed_out:
                raise
            raise UnavailableError(
                f"An earlier run of job {self._lease.job!r} took the transactional id of {self.name}, "
                "so the output was discarded."
            ) from None

    def close(self) -> None:
        if self._transactor:
            # The broker aborts the transaction at its timeout in any case.
            with suppress(OffsetsError):
                self._transactor.settle()
        self._transactor = None
