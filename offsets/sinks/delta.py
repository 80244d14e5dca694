"""Delta Lake output, through delta-rs.

The marker is a set of application transactions in the commit. They hold only numbers, so one of them is the table
version whose commit information has the marker's details.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from offsets.errors import ConfigError, OffsetsError, UnavailableError
from offsets.extras import require
from offsets.generations import decode_generation, encode_generation
from offsets.sinks.conversion import map_leaf_types, unify_schemas
from offsets.sinks.delta_rows import (
    ACTION_COLUMN,
    DELETE_ACTION,
    DeltaRules,
    MergeSource,
    get_written_columns,
    quote_identifier,
)
from offsets.sinks.markers import BatchKey, Commit, Marker
from offsets.sinks.reducing import KeyedChanges, require_columns
from offsets.sinks.replayable import Replayable
from offsets.sinks.storage_errors import translate_storage_error
from offsets.stores import Lease

_MAX_COMMIT_CONFLICTS = 20
_DETAILS_KEY = "offsets.marker"
# Under delta.setTransactionRetentionDuration, a transaction whose lastUpdated is old or missing is dropped.
# A marker must outlast any downtime, so its lastUpdated is in the year 9999.
_LAST_UPDATED_MS = 253_370_764_800_000
# Other writers may commit while the history is read.
_HISTORY_MARGIN = 100
_ADVICE = "Check the path, the storage options, the user's rights and the table's constraints."


@dataclass(frozen=True)
class DeltaOptions:
    changes: KeyedChanges | None
    partition_by: tuple[str, ...]
    # For the object store: credentials, region and the like. A token may be renewed within a batch.
    storage: Mapping[str, str] = field(compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.storage, Mapping) or not all(
            isinstance(text, str) for item in self.storage.items() for text in item
        ):
            raise ConfigError("The options of write_delta must map strings to strings.")
        # The caller may change its mapping later.
        object.__setattr__(self, "storage", dict(self.storage))

    def check(self, rows: pa.Table) -> None:
        require_columns(rows, self.partition_by)
        if self.changes:
            self.changes.check(rows)
            if nested := [name for name in self.changes.key if pa.types.is_nested(rows[name].type)]:
                raise ConfigError(f"key names {nested[0]}, which has a nested type. Use primitive columns.")


def _choose_stored_type(data_type: pa.DataType) -> pa.DataType:
    """Delta has no extension types, and delta-rs would store an unsigned integer as a signed one of its width."""
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.storage_type
    if pa.types.is_unsigned_integer(data_type):
        return pa.type_for_alias(f"int{min(64, 2 * data_type.bit_width)}")
    return data_type


class DeltaSink(Replayable):
    _options: DeltaOptions

    def __init__(self, name: str, lease: Lease, generation: str, url: str) -> None:
        super().__init__(name, lease, generation)
        self._delta, self._url = require("deltalake", "delta"), url
        self._table: Any = None
        self._last: Marker | None = None

    def set_options(self, options: DeltaOptions) -> None:
        if self._table is not None and options.storage != self._options.storage:
            self._table = None
        super().set_options(options)

    def read_markers(self) -> list[Marker]:
        with self._translate_errors():
            if self._table is not None:
                self._table.update_incremental()
            elif self._delta.DeltaTable.is_deltatable(self._url, self._options.storage):
                self._open_table()
            else:
                return []
            return self._read_latest_marker()

    def _open_table(self) -> None:
        self._table = self._delta.DeltaTable(self._url, storage_options=self._options.storage)

    def _read_latest_marker(self) -> list[Marker]:
        def get_version(application: str) -> Any:
            return self._table.transaction_version(f"offsets-{application}")

        encoded = get_version(f"{self._root_writer}-generation")
        generation = self._generation if encoded is None else decode_generation(self._generation, encoded)
        writer = f"{self._job_name}-{generation}"
        if (number := get_version(writer)) is None:
            return []
        key = BatchKey(generation, number, f"{get_version(f'{writer}-digest'):015x}")
        if self._last is None or self._last.key != key:
            version = get_version(f"{self._root_writer}-version")
            information = {} if version is None else self._read_commit_information(version)
            self._last = Marker.from_details(key, json.loads(information.get(_DETAILS_KEY, "{}")))
        return [self._last]

    def _read_commit_information(self, version: int) -> dict[str, Any]:
        """Empty once the table's log retention has removed that commit."""
        history = self._table.history(self._table.version() - version + _HISTORY_MARGIN)
        return next((entry for entry in history if entry["version"] == version), {})

    def prepare(self, commit: Commit, parts: list[pa.Table]) -> None:
        changes = self._options.changes
        with self._translate_errors():
            if self._table is None:
                self._create_table(parts)
            rules = DeltaRules(self._table, self.name)
            self._source = rules.build_merge_source(parts, changes) if changes else rules.build_append_rows(parts)
        self._schema, self._conflict_count = self._table.schema(), 0

    def prepare_marker(self, commit: Commit, empty_frame: pa.Table) -> bool:
        with self._translate_errors():
            if self._table is None:
                # With no rows, a frame may not know the types that the table is to have.
                if "null" in str(empty_frame.schema.types):
                    return False
                self._create_table([empty_frame])
            self._schema, self._conflict_count = self._table.schema(), 0
            self._source = pa.schema(self._schema.to_arrow()).empty_table()
        return True

    def _create_table(self, parts: list[pa.Table]) -> None:
        """Empty, so that every batch commits on a snapshot whose marker it has seen."""
        schemas = [part.select(get_written_columns(part, self._options.changes)).schema for part in parts]
        schema = pa.schema(
            column.with_type(map_leaf_types(column.type, _choose_stored_type)).with_nullable(True)
            for column in unify_schemas(schemas, self.name)
        )
        try:
            self._delta.write_deltalake(
                self._url,
                schema.empty_table(),
                mode="ignore",
                partition_by=list(self._options.partition_by) or None,
                storage_options=self._options.storage,
            )
        except Exception as error:
            columns = ", ".join(f"{column.name} {column.type}" for column in schema)
            advice = f"Check the path, the storage options, and that Delta supports the columns: {columns}."
            if not isinstance(error, self._delta.exceptions.CommitFailedError):
                raise translate_storage_error(error, self.name, advice) from None
            # Another writer created the table first.
        self._open_table()

    def is_alias_of(self, other: Replayable) -> bool:
        if not isinstance(other, DeltaSink) or self._table.metadata().id != other._table.metadata().id:
            return False
        # A copy of a table has its id, but later commits of its own.
        version = min(self._table.version(), other._table.version())
        with self._translate_errors():
            return self._read_commit_information(version) == other._read_commit_information(version)

    def _publish(self, commit: Commit) -> bool:
        if self._table.schema() != self._schema:
            raise UnavailableError(f"The schema of {self.name} changed while a batch was being written.")
        with self._translate_errors():
            try:
                self._commit(commit.marker)
            except self._delta.exceptions.CommitFailedError:
                seen_version = self._table.version()
                self._table.update_incremental()
                if self._table.version() == seen_version:
                    raise
                self._conflict_count += 1
                if self._conflict_count > _MAX_COMMIT_CONFLICTS:
                    raise UnavailableError(f"Other writers keep changing {self.name}.") from None
                return False
        return True

    def _commit(self, marker: Marker) -> None:
        next_version = self._table.version() + 1
        transactions = {
            self._writer: marker.key.number,
            f"{self._writer}-digest": int(marker.key.digest, 16),
            f"{self._root_writer}-generation": encode_generation(marker.key.generation),
            f"{self._root_writer}-version": next_version,
        }
        properties = self._delta.CommitProperties(
            custom_metadata={_DETAILS_KEY: json.dumps(marker.encode_details(), separators=(",", ":"))},
            # With retries, delta-rs would commit on a newer snapshot, whose marker nobody has checked.
            max_commit_retries=0,
            app_transactions=[
                self._delta.Transaction(f"offsets-{application}", version, _LAST_UPDATED_MS)
                for application, version in transactions.items()
            ],
        )
        if isinstance(self._source, MergeSource):
            self._merge(self._source, properties)
        else:
            self._delta.write_deltalake(self._table, self._source, mode="append", commit_properties=properties)
        # A merge that changes nothing commits nothing.
        if self._table.version() == next_version:
            self._last = marker

    def _merge(self, source: MergeSource, properties: Any) -> None:
        assert self._options.changes is not None
        keys = map(quote_identifier, self._options.changes.key)
        merge = self._table.merge(
            source.rows,
            " AND ".join(f"stored.{key} = new.{key}" for key in keys),
            source_alias="new",
            target_alias="stored",
            commit_properties=properties,
        ).when_matched_delete(f"new.{ACTION_COLUMN} = {DELETE_ACTION}")
        for action, names in enumerate(source.assignments):
            values = {name: f"new.{name}" for name in map(quote_identifier, names)}
            predicate = f"new.{ACTION_COLUMN} = {action}"
            merge = merge.when_matched_update(values, predicate).when_not_matched_insert(values, predicate)
        merge.execute()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OffsetsError:
            raise
        except Exception as error:
            raise translate_storage_error(error, self.name, _ADVICE) from None
