"""Puts the rows of a keyed write in arrival order: by offset, and across partitions by Kafka timestamp."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import Indices, Mask, create_range, find_running_maxima
from offsets.engines import Records
from offsets.errors import BatchError
from offsets.model import Partition, listed
from offsets.sinks.frames import ABSENT, get_coordinate_names, without_added_columns
from offsets.sinks.reducing import ACCUMULATING, KeyedChanges, group_numbers, has_repeats

# As `latest_by`, these say no more than the arrival order does.
OFFSET_NAMES = (("offset",), ("_offset",))
_COORDINATE_TYPES = {"topic": pa.string(), "partition": pa.int32(), "offset": pa.int64()}


class ArrivalOrder:
    """`written` names the frame's columns that the destination stores."""

    def __init__(self, changes: KeyedChanges, written: Sequence[str], records: Records) -> None:
        self._changes, self._records = changes, records
        self._replaced = [
            name for name in written if name not in changes.key and changes.merge.get(name) not in ACCUMULATING
        ]
        self._only_accumulates = not (self._replaced or changes.delete_when)
        # Whether an order that the frame cannot tell is an error. `latest_by` and `on_match` are rules of their own.
        has_versions = changes.latest_by and changes.latest_by not in OFFSET_NAMES
        self._is_required = not (self._only_accumulates or has_versions or changes.insert_only)

    def find_indices(self, frame: pa.Table, groups: Indices, are_sums_commutative: bool = False) -> Indices:
        """The frame's rows in order. `groups` numbers their keys.

        With `are_sums_commutative`, rows that only accumulate are spared the search for their timestamps.
        """
        names = get_coordinate_names(frame)
        if self._changes.latest_by in OFFSET_NAMES:
            names["offset"] = self._changes.latest_by[0]
        must_order = self._is_required and has_repeats(groups)
        if "offset" not in names:
            if must_order:
                raise self._describe_unknown_order("Keep the columns _topic, _partition and _offset in the frame")
            return np.arange(len(frame))
        coordinates = pa.table({field: frame[name].cast(_COORDINATE_TYPES[field]) for field, name in names.items()})
        source = [field for field in Partition._fields if field in names]
        partitions = _number_partitions(coordinates, source)
        order = _sort_by_offset(partitions, coordinates["offset"].fill_null(-1).to_numpy())
        if (self._only_accumulates and are_sums_commutative) or not has_repeats(groups):
            return order
        if not self._tells_partitions(source):
            if must_order and not self._follows_record_keys(coordinates, groups):
                raise self._describe_unknown_order("Keep the columns _topic and _partition beside _offset in the frame")
            return order
        some_partition = np.empty(len(groups), np.int64)
        some_partition[groups] = partitions
        has_moved = np.zeros(len(groups), bool)
        has_moved[groups[partitions != some_partition[groups]]] = True
        if has_moved.any():
            groups, partitions = groups[order], partitions[order]
            slots = np.flatnonzero(has_moved[groups])
            slots = slots[np.argsort(groups[slots], kind="stable")]
            order[slots] = self._sort_by_timestamp(frame, coordinates, order[slots], groups[slots], partitions[slots])
        return order

    def _tells_partitions(self, source: Sequence[str]) -> bool:
        """Whether the columns `source` tell the batch's partitions apart."""
        if len(source) == len(Partition._fields):
            return True
        partitions = self._records.get_partitions()
        return len({tuple(getattr(partition, field) for field in source) for partition in partitions}) == len(
            partitions
        )

    def _follows_record_keys(self, coordinates: pa.Table, groups: Indices) -> bool:
        """Whether no Kafka key is in two partitions, and the offsets of each key's rows are all of one Kafka key."""
        metadata = self._records.get_metadata()
        if metadata is None or metadata["key"].null_count:
            return False
        record_keys = group_numbers(metadata, ["key"])
        if record_keys.max(initial=0) != group_numbers(metadata, ["key", *Partition._fields]).max(initial=0):
            return False
        candidates = metadata.select(coordinates.column_names).append_column("record_key", pa.array(record_keys))
        rows = coordinates.append_column("group", pa.array(groups))
        pairs = rows.join(candidates, coordinates.column_names, join_type="inner").group_by(["group", "record_key"])
        matches = pairs.aggregate([([], "count_all")])
        sizes, matched_groups = np.bincount(groups), matches["group"].to_numpy()
        complete_groups = matched_groups[matches["count_all"].to_numpy() == sizes[matched_groups]]
        return bool(np.isin(np.flatnonzero(sizes > 1), complete_groups).all())

    def _sort_by_timestamp(
        self, frame: pa.Table, coordinates: pa.Table, indices: Indices, groups: Indices, partitions: Indices
    ) -> Indices:
        """The arguments are sorted by key, partition and offset. The order within a partition is kept."""
        timestamps = self._find_timestamps(coordinates.take(indices))
        if (timestamps < 0).any():
            if self._is_required:
                raise self._describe_unknown_order("They come from several partitions, and have no Kafka timestamp")
            return indices
        segments = np.cumsum(_find_changes(groups) | _find_changes(partitions))
        times = find_running_maxima(np.unique(timestamps, return_inverse=True)[1], segments)
        order = np.lexsort((times, groups))
        if self._is_required:
            self._check_ties(frame, indices[order], groups[order], partitions[order], times[order])
        return indices[order]

    def _find_timestamps(self, coordinates: pa.Table) -> Indices:
        """-1 where a record has none, or is unknown."""
        timestamps = np.full(len(coordinates), -1)
        if (metadata := self._records.get_metadata()) is not None:
            names = coordinates.column_names
            rows = coordinates.append_column("row", create_range(len(coordinates)))
            found = rows.join(metadata.select([*names, "timestamp"]), names, join_type="inner")
            timestamps[found["row"].to_numpy()] = found["timestamp"].fill_null(-1).to_numpy()
        return timestamps

    def _check_ties(
        self, frame: pa.Table, indices: Indices, groups: Indices, partitions: Indices, times: Indices
    ) -> None:
        """Raise if rows of one key and timestamp, in several partitions, differ where it changes the result."""
        is_new_tie = _find_changes(groups) | _find_changes(times)
        ties = np.cumsum(is_new_tie)
        is_contested = np.isin(ties, ties[_find_changes(partitions) & ~is_new_tie])
        flags = [name for name in frame.column_names if name.startswith(ABSENT)]
        if not (flags or _depends_on_history(self._changes.merge, self._changes.delete_when)):
            is_contested &= np.isin(ties, ties[np.append(_find_changes(groups)[1:], True)])
        pairs = np.flatnonzero(is_contested & ~is_new_tie)
        names = {*self._replaced, *flags, *filter(None, [self._changes.delete_when])}
        for values in frame.select(list(names)).columns if len(pairs) else ():
            if not values.take(indices[pairs]).equals(values.take(indices[pairs - 1])):
                raise self._describe_unknown_order("They come from several partitions, with the same Kafka timestamp")

    def _describe_unknown_order(self, advice: str) -> BatchError:
        return BatchError(
            f"The frame has several rows for one {listed(self._changes.key)}, and nothing tells which is the latest. "
            f"{advice}. To order them by a column, pass latest_by (--latest-by for `offsets run`)."
        )


def sort_by_arrival(frame: pa.Table, changes: KeyedChanges, records: Records) -> pa.Table:
    """For a destination that stores every column but ours, and compares keys as Arrow does."""
    changes.check(frame)
    if not len(frame):
        return frame
    order = ArrivalOrder(changes, without_added_columns(frame).column_names, records)
    return frame.take(order.find_indices(frame, group_numbers(frame, changes.key)))


def _depends_on_history(merge: Mapping[str, str], delete_when: str | None) -> bool:
    """Whether the order of rows before a key's last one matters."""
    return any(delete_when or how not in ACCUMULATING for how in merge.values())


def _find_changes(values: Indices) -> Mask:
    """For each value, whether it starts a run of equal ones."""
    return np.append(True, values[1:] != values[:-1])


def _number_partitions(coordinates: pa.Table, source: Sequence[str]) -> Indices:
    numbers = np.zeros(len(coordinates), np.int64)
    if "partition" in source:
        numbers += coordinates["partition"].fill_null(0).to_numpy()
    # Comparing with one topic takes a fraction of the time of hashing each.
    if "topic" in source and not pc.all(pc.equal(coordinates["topic"], coordinates["topic"][0])).as_py():
        numbers += group_numbers(coordinates, ["topic"]) << 32
    return numbers


def _sort_by_offset(partitions: Indices, offsets: Indices) -> Indices:
    steps = np.diff(partitions)
    is_sorted = np.all((steps > 0) | ((steps == 0) & (np.diff(offsets) >= 0)))
    return np.arange(len(offsets)) if is_sorted else np.lexsort((offsets, partitions))
