"""The output of one batch that waits for its completion: Kafka, files and Delta."""

from __future__ import annotations

import os
import re
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

from offsets.errors import ConfigError
from offsets.filesystems import locate, resolve_path
from offsets.kafka.cluster import Cluster
from offsets.kafka.settings import KafkaArgument, KafkaSettings
from offsets.model import Coordinates, Plan, Positions
from offsets.redaction import without_credentials
from offsets.sinks.markers import Commit, Marker, is_ahead_of_store, require_current_store
from offsets.stores import Lease

if TYPE_CHECKING:
    import pyarrow as pa

    from offsets.sinks.messages import Messages
    from offsets.sinks.replayable import Replayable

# Output past this waits in temporary files.
_MOST_BYTES_IN_MEMORY = 64 << 20
# A handler may pass new settings in each batch, such as a renewed token.
_MAX_CACHED_CLIENTS = 32
_CREDENTIAL_OPTION = re.compile(r"key|token|secret|password|credential", re.IGNORECASE)


class Destinations:
    """The replayable sinks of one run. They remember their markers between batches."""

    def __init__(self, lease: Lease, settings: KafkaSettings) -> None:
        self.lease, self.settings = lease, settings
        self._sinks: dict[tuple[Hashable, str], Replayable] = {}
        # By table; see `append_frame`.
        self.spare_columns: dict[str, set[str]] = {}
        self._clusters: deque[tuple[Cluster, str]] = deque(maxlen=_MAX_CACHED_CLIENTS)

    def get_cluster(self, settings: KafkaSettings) -> tuple[Cluster, str]:
        """A client and the cluster's id, by which two spellings of one cluster are one destination."""
        for cluster, cluster_id in self._clusters:
            if cluster.settings.brokers == settings.brokers and cluster.settings.has_same_client(settings):
                return cluster, cluster_id
        cluster = Cluster(settings)
        self._clusters.append((cluster, cluster.cluster_id()))
        return self._clusters[-1]

    def get_sink(self, key: Hashable, generation: str, create: Callable[[], Replayable]) -> Replayable:
        if (key, generation) not in self._sinks:
            self._sinks[key, generation] = create()
        return self._sinks[key, generation]

    def close(self) -> None:
        while self._sinks:
            self._sinks.popitem()[1].close()


@dataclass(eq=False)
class _Output:
    sink: Replayable
    options: Any
    parts: list[pa.Table] = field(default_factory=list)
    empty_frame: pa.Table | None = None


class Outputs:
    def __init__(self, plan: Plan, destinations: Destinations, spark: Any, positions: Positions) -> None:
        """`positions` are all of the job's positions before the batch."""
        self._plan, self._commit = plan, Commit(plan, positions)
        self._destinations, self._lease, self._spark = destinations, destinations.lease, spark
        self.spare_columns = destinations.spare_columns
        self._outputs: dict[Hashable, _Output] = {}
        self._publishing: list[_Output] = []
        # By cluster id, in the order of first use.
        self._clients: dict[str, list[Cluster]] = {}
        self._joined_parts: list[pa.Table] = []
        self._joined_messages: Messages | None = None
        self._bytes = 0

    def produce(self, messages: pa.Table, kafka: KafkaArgument | None) -> None:
        from offsets.sinks.topic import TopicOptions, TopicSink

        job_settings = self._destinations.settings
        settings = job_settings if kafka is None else KafkaSettings(kafka)
        cluster, cluster_id = self._destinations.get_cluster(settings)
        if cluster_id == self._lease.cluster_id and settings.adds_nothing_to(job_settings):
            if len(messages):
                self._joined_parts.append(self._hold_rows(messages))
            return
        clients = self._clients.setdefault(cluster_id, [])
        index = next((i for i, client in enumerate(clients) if client.settings.has_same_client(settings)), len(clients))
        if index == len(clients):
            clients.append(cluster)
        self._add_output((cluster_id, index), TopicSink, f"Kafka at {settings.brokers}", lambda: index, messages, None)
        for index, client in enumerate(clients):
            self._outputs[cluster_id, index].sink.set_options(TopicOptions(client, len(clients)))

    def write_files(self, rows: pa.Table, path: str, options: Any) -> None:
        from offsets.sinks.files import FileSink

        options.check(rows)
        url, identity, _ = resolve_path(path, self._spark)
        self._add_output(identity, FileSink, without_credentials(path), lambda: locate(url, self._spark), rows, options)

    def write_delta(self, rows: pa.Table, path: str, options: Any) -> None:
        from offsets.sinks.delta import DeltaSink

        options.check(rows)
        url, identity, is_local = resolve_path(path, self._spark)
        if not is_local and os.path.isdir(f"{path}/_delta_log"):
            raise ConfigError(
                f"{path} is a Delta table on the driver's disk, but fs.defaultFS resolves it to "
                f"{without_credentials(url)}. Pass that URL, or one that starts with file://."
            )
        # Options such as an endpoint or an account give one URL several meanings.
        selectors = sorted(item for item in options.storage.items() if not _CREDENTIAL_OPTION.search(item[0]))
        key = identity if is_local else (identity, *selectors)
        self._add_output(key, DeltaSink, without_credentials(path), lambda: url, rows, options)

    @property
    def has_replayable_output(self) -> bool:
        """After `prepare`, whether `publish` makes output visible before the store commits."""
        return bool(self._publishing)

    def prepare(
        self, timed: Callable[[str], Any], excluded: Collection[Coordinates] = (), is_resumed: bool = False
    ) -> None:
        """Stage the output and raise any error that a destination would raise. Publishes nothing.

        `excluded` are the batch's dead letters. `is_resumed` tells that they come from its publishing mark.
        """
        letter_numbers = [letter.number for letter in (self._lease.replayed_letters or {}).values()]
        self._commit = replace(self._commit, excluded=excluded, letter_numbers=letter_numbers, is_resumed=is_resumed)
        # Dead letters leave a marker even with no rows. Otherwise a replay could publish them, and a restored store
        # that has lost both batches would publish them again.
        outputs = [output for output in self._outputs.values() if output.parts or excluded]
        self._publishing = list(outputs)
        markers = self._check_markers(outputs, timed)
        # A destination that holds the batch already is not asked to accept it again.
        unpublished = [
            output
            for output, stored in zip(outputs, markers, strict=True)
            if not output.sink.is_published(self._commit, stored)
        ]
        # With no other output a refusal may wait for the store's transaction, since nothing is visible before it.
        if (messages := self.joined_messages()) and unpublished:
            with self._lease.lock_transactor() as transactor:
                messages.verify(transactor)
        for output in sorted(unpublished, key=lambda output: output.sink.holds_transaction):
            with timed(output.sink.name):
                if output.parts:
                    output.sink.prepare(self._commit, output.parts)
                elif not output.sink.prepare_marker(self._commit, output.empty_frame):
                    self._publishing.remove(output)
        for first, second in combinations((output.sink for output in unpublished if output in self._publishing), 2):
            if first.is_alias_of(second):
                raise ConfigError(
                    f"{first.name} and {second.name} are one destination, which takes one commit for each batch. "
                    "Use the same path and options in all calls to it."
                )

    def joined_messages(self) -> Messages | None:
        """The Kafka output that joins the store's transaction. For use after the handler has returned."""
        if self._joined_parts and self._joined_messages is None:
            from offsets.sinks.messages import Messages

            cluster, _ = self._destinations.get_cluster(self._destinations.settings)
            self._joined_messages = Messages(cluster, self._joined_parts)
        return self._joined_messages

    def publish(self, timed: Callable[[str], Any]) -> None:
        sinks = [output.sink for output in self._publishing]
        for sink in sorted(sinks, key=lambda sink: not sink.holds_transaction):
            with timed(sink.name):
                sink.publish_once(self._commit)

    def _check_markers(self, outputs: list[_Output], timed: Callable[[str], Any]) -> list[list[Marker]]:
        """The markers of each of `outputs`. Raises if any is ahead of the store."""
        markers = []
        for output in outputs:
            with timed(output.sink.name):
                markers.append(output.sink.read_markers())
        if any(is_ahead_of_store(marker, self._commit) for stored in markers for marker in stored):
            # A destination with no rows in this batch may be further ahead.
            sinks = (output.sink for output in self._outputs.values())
            named = [(sink.name, marker) for sink in sinks for marker in sink.read_markers()]
            require_current_store(self._commit, named, self._lease)
        return markers

    def _add_output(
        self, key: Hashable, sink_type: Any, name: str, get_target: Callable[[], object], rows: pa.Table, options: Any
    ) -> None:
        generation = self._plan.generation
        sink = self._destinations.get_sink(
            key, generation, lambda: sink_type(name, self._lease, generation, get_target())
        )
        output = self._outputs.setdefault(key, _Output(sink, options))
        if output.parts and not len(rows):
            return
        if not isinstance(sink, sink_type) or (output.parts and output.options != options):
            raise ConfigError(f"Calls of one batch to {name} are published as one, so give them the same options.")
        output.options = options
        if options is not None:
            sink.set_options(options)
        if len(rows):
            output.parts.append(self._hold_rows(rows))
        else:
            output.empty_frame = rows

    def _hold_rows(self, rows: pa.Table) -> pa.Table:
        import pyarrow as pa

        # Older versions of pyarrow have no `nbytes` for the string views of Polars.
        self._bytes += rows.get_total_buffer_size()
        if self._bytes <= _MOST_BYTES_IN_MEMORY:
            return rows
        # The mapping outlives the file's name, so nothing is left behind.
        with tempfile.NamedTemporaryFile(prefix="offsets-") as file:
            with pa.ipc.new_stream(file.name, rows.schema) as writer:
                writer.write_table(rows)
            return pa.ipc.open_stream(pa.memory_map(file.name)).read_all()
