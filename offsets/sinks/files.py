"""File output. A batch is one file, or with partitions one directory, whose name is its marker.

The marker's details would not fit in a name, so they are in a file that is written before the batch is published.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from offsets.errors import ConfigError, OffsetsError
from offsets.filesystems import Location
from offsets.model import new_token
from offsets.sinks.file_formats import BATCH_COLUMN, write_batch
from offsets.sinks.file_formats import FileOptions as FileOptions
from offsets.sinks.markers import BatchKey, Commit, Marker
from offsets.sinks.replayable import Replayable
from offsets.sinks.storage_errors import translate_storage_error
from offsets.stores import Lease

# Readers pass over names that start with an underscore.
_STAGING = "_offsets_staging"
_EMPTY_PREFIX = "_empty-"
_DETAILS_DIRECTORY = "_offsets"
# A staged directory holds files under their final names, which a glob would find; so it waits outside.
_STAGING_BESIDE = f"../{_STAGING}"
_ADVICE = (
    "Check the path, its free space and the user's rights. With partition_by, the parent directory must be "
    "writable and on the same file system."
)


class FileSink(Replayable):
    _options: FileOptions

    def __init__(self, name: str, lease: Lease, generation: str, directory: Location) -> None:
        super().__init__(name, lease, generation)
        if not directory.can_publish:
            raise ConfigError(
                f"The file system of {name} has no atomic rename, so a batch could appear in part or twice. "
                "Use a local or HDFS path, or write_delta."
            )
        with self._translate_errors():
            has_spark_metadata = directory.exists("_spark_metadata")
        if has_spark_metadata:
            raise ConfigError(
                f"{name} holds the _spark_metadata of a Structured Streaming sink, so Spark would not see new "
                "files there. Choose another folder, or delete the files that it does not list and then itself."
            )
        self._directory = directory
        self._last: Marker | None = None
        self._staged: str | None = None
        self._details_file = ""
        with self._translate_errors():
            for staging in (_STAGING, _STAGING_BESIDE):
                self._sweep(staging)

    def read_markers(self) -> list[Marker]:
        # Listed once: from then on this run knows, and the rename still refuses a batch that is there.
        if self._last is None:
            with self._translate_errors():
                names = self._directory.names()
                keys = (self._parse_batch_name(name, f"part-|{_EMPTY_PREFIX}|{BATCH_COLUMN}=") for name in names)
                if latest := max(filter(None, keys), default=None):
                    self._last = Marker.from_details(latest, self._read_details(latest))
        return [self._last] if self._last else []

    def prepare(self, commit: Commit, parts: list[pa.Table]) -> None:
        options = self._options
        target = f"{BATCH_COLUMN}={{}}" if options.partition_by else f"part-{{}}.{options.format}"
        staging = _STAGING_BESIDE if options.partition_by else _STAGING
        self._stage_batch(commit, target, staging, lambda path: write_batch(parts, path, options, self.name))

    def prepare_marker(self, commit: Commit, empty_frame: pa.Table) -> bool:
        self._stage_batch(commit, _EMPTY_PREFIX + "{}", _STAGING, Path.touch)
        return True

    def _stage_batch(self, commit: Commit, target_format: str, staging: str, write: Callable[[Path], None]) -> None:
        key = commit.marker.key
        batch_name = f"{self._writer}-{key.number:010}-{key.digest}"
        self._target = target_format.format(batch_name)
        self._staged = f"{staging}/{self._writer}.{self._lease.number}.{new_token()}"
        self._details_file = f"{_DETAILS_DIRECTORY}/_{batch_name}.{self._lease.number:010}.{new_token()}"
        with self._translate_errors(), tempfile.TemporaryDirectory(prefix="offsets-") as scratch:
            data, details = Path(scratch, "batch"), Path(scratch, "details")
            write(data)
            details.write_text(json.dumps(commit.marker.encode_details()))
            self._directory.upload(data, self._staged)
            self._directory.upload(details, self._details_file)
            self._remove_old_details()

    def is_alias_of(self, other: Replayable) -> bool:
        with self._translate_errors():
            return isinstance(other, FileSink) and self._directory.exists(other._details_file)

    def publish_once(self, commit: Commit) -> None:
        with self._translate_errors():
            super().publish_once(commit)
            if self._staged:
                self._directory.remove(self._staged)
        self._staged = None

    def _publish(self, commit: Commit) -> bool:
        assert self._staged is not None
        is_published = self._directory.publish(self._staged, self._target)
        self._last = commit.marker if is_published else None
        return is_published

    def _parse_batch_name(self, name: str, prefix_pattern: str) -> BatchKey | None:
        """None unless `name` is of this job."""
        match = re.match(rf"(?:{prefix_pattern})({re.escape(self._root_writer)}[0-9a-f]*)-(\d+)-([0-9a-f]+)", name)
        return BatchKey(match[1].rpartition("-")[2], int(match[2]), match[3]) if match else None

    def _list_details(self) -> Iterator[tuple[str, BatchKey]]:
        for name in self._directory.names(_DETAILS_DIRECTORY):
            if batch_key := self._parse_batch_name(name, "_"):
                yield f"{_DETAILS_DIRECTORY}/{name}", batch_key

    def _read_details(self, key: BatchKey) -> dict[str, Any]:
        # Of several runs that prepared the batch, the last one published it.
        for path, stored_key in sorted(self._list_details(), reverse=True):
            # An attempt that failed before it published may have left an incomplete file.
            with suppress(json.JSONDecodeError):
                if stored_key == key:
                    return dict(json.loads(self._directory.read(path)))
        return {}

    def _remove_old_details(self) -> None:
        for path, batch_key in self._list_details():
            if self._last and batch_key < self._last.key:
                self._directory.remove(path)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OffsetsError:
            raise
        except Exception as error:
            # A newer run sweeps this one's staging away.
            self._lease.check()
            raise translate_storage_error(error, self.name, _ADVICE) from None

    def _sweep(self, staging: str) -> None:
        """Remove what earlier attempts staged."""
        for name in self._directory.names(staging):
            match = re.fullmatch(rf"{re.escape(self._root_writer)}[0-9a-f]*\.(\d+)\.\w+", name)
            if match and int(match[1]) <= self._lease.number:
                # Renamed first: a frozen run must not wake to publish a directory that is half deleted.
                trash = f"{staging}/{self._writer}.0.{new_token()}"
                self._directory.publish(f"{staging}/{name}", trash)
                self._directory.remove(trash)
