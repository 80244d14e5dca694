"""Reduces the changes of a batch to one for each key, with the result that applying them in turn would have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import Indices, Mask, as_array, as_mask, find_last_rows, get_storage
from offsets.errors import ConfigError
from offsets.model import listed
from offsets.sinks.frames import refused_row

# These count every row, even one that is older than the stored version.
ACCUMULATING = ("sum", "min", "max")
_MERGES = (*ACCUMULATING, "keep", "coalesce")


def as_names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def require_columns(rows: pa.Table, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in rows.column_names]:
        raise ConfigError(f"The frame has no column {listed(missing)}; it has {listed(rows.column_names, 30)}.")


def group_numbers(rows: pa.Table, key: Sequence[str]) -> Indices:
    """For each row, a number from zero that it shares with exactly the rows of its key, in order of appearance."""
    numbers = _encode_values(as_array(rows[key[0]]))
    for name in key[1:]:
        numbers = _encode_values(pa.array(numbers * len(rows) + _encode_values(as_array(rows[name]))))
    return numbers


def _encode_values(values: pa.Array) -> Indices:
    plain = get_storage(values)
    plain = plain.dictionary_decode() if pa.types.is_dictionary(plain.type) else plain
    return np.asarray(plain.dictionary_encode("encode").indices, np.int64)


def has_repeats(groups: Indices) -> bool:
    return bool(groups.max(initial=-1) + 1 < len(groups))


@dataclass(frozen=True)
class KeyedChanges:
    key: tuple[str, ...]
    merge: Mapping[str, str] = field(default_factory=dict)
    latest_by: tuple[str, ...] = ()
    delete_when: str | None = None
    insert_only: bool = False

    @property
    def accumulates(self) -> bool:
        return any(how in ACCUMULATING for how in self.merge.values())

    def check(self, rows: pa.Table) -> None:
        self.check_options(rows)
        for name in (*self.key, *self.latest_by):
            if rows[name].null_count:
                raise refused_row(rows, pc.index(rows[name].is_null(), True).as_py(), self.describe_null(name))

    def check_options(self, rows: pa.Table) -> None:
        if not self.key:
            raise ConfigError("key must name at least one column.")
        require_columns(rows, [*self.key, *self.merge, *self.latest_by, *as_names(self.delete_when)])
        for name, how in self.merge.items():
            if how not in _MERGES or name in (*self.key, *self.latest_by):
                raise ConfigError(
                    f"merge maps {name} to {how!r}. It takes {listed(_MERGES)}, for columns outside key and latest_by."
                )
        if self.delete_when and rows[self.delete_when].type not in (pa.bool_(), pa.null()):
            raise ConfigError(f"delete_when must name a boolean column; {self.delete_when} is not one.")
        if self.insert_only and (self.merge or self.delete_when):
            raise ConfigError("on_match='ignore' only inserts. Leave out merge and delete_when.")

    def describe_null(self, name: str) -> str:
        return f"has no {name}, which {'key' if name in self.key else 'latest_by'} needs"

    def find_deletes(self, rows: pa.Table) -> Mask:
        return as_mask(rows[self.delete_when]) if self.delete_when else np.zeros(len(rows), bool)


class Reduction:
    """Of rows in arrival order: the last delete of each key, and the rows that come after it, which survive.

    Each method gives one result for each key that has survivors, in the order of their first survivors.
    """

    def __init__(self, groups: Indices, is_delete: Mask) -> None:
        self._groups = groups
        last_deletes = find_last_rows(groups, is_delete)
        self.deletes = last_deletes[last_deletes >= 0]
        self._survives = np.arange(len(groups)) > last_deletes[groups] if len(self.deletes) else ~is_delete
        from_end = find_last_rows(groups[::-1], self._survives[::-1])
        self.first = np.sort(len(groups) - 1 - from_end[from_end >= 0])
        self._keys = groups[self.first]

    def find_last(self, is_chosen: Mask | None = None) -> Indices:
        """The index of the last chosen survivor, or -1."""
        is_candidate = self._survives if is_chosen is None else self._survives & is_chosen
        return find_last_rows(self._groups, is_candidate)[self._keys]

    def find_smallest(self, ranks: Indices, is_chosen: Mask) -> Indices:
        """The index of the first of the chosen survivors with the lowest rank, or -1."""
        count, candidates = len(ranks), np.flatnonzero(self._survives & is_chosen)
        nothing = np.iinfo(np.int64).max
        best = np.full(self._groups.max() + 1, nothing)
        np.minimum.at(best, self._groups[candidates], ranks[candidates] * count + candidates)
        return np.asarray(np.where(best == nothing, -1, best % count)[self._keys])

    def aggregate(self, values: pa.ChunkedArray, function: str) -> pa.ChunkedArray:
        """With one of Arrow's grouped aggregations, which gets the survivors in order."""
        rows = pa.table({"group": self._groups, "value": values})
        survivors = rows.filter(self._survives) if len(self.deletes) else rows
        totals = survivors.group_by("group", use_threads=False).aggregate([("value", function)])
        return totals[f"value_{function}"].take(pc.index_in(self._keys, totals["group"].combine_chunks()))
