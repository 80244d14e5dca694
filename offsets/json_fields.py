"""Tells which top-level fields JSON objects have, without decoding their values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from offsets.arrays import Mask, text_of

_VALUES_PER_PARSE = 5000
# Records whose field names never repeat must not grow the run's memory.
_MAX_CACHED_NAMES = 2000
# msgspec cannot name a field with these.
_ESCAPED = re.compile(r'[\\"\x00-\x1f]')
_ANY_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class FieldScanner:
    """Each value must be one valid JSON object."""

    def __init__(self) -> None:
        self._known: frozenset[str] = frozenset()

    def find_names(self, values: pa.ChunkedArray) -> set[str]:
        """The names of all their fields, and some or all of the names of earlier calls."""
        names = set(self._known)
        for text in _join_values(values):
            try:
                # This takes a third of the time of building a dict for each record.
                _create_decoder(tuple(sorted(self._known)), allows_others=False).decode_lines(text)
            except msgspec.ValidationError:
                names.update(*_ANY_FIELDS.decode_lines(text))
                if len(names) <= _MAX_CACHED_NAMES:
                    self._known = frozenset(name for name in names if not _ESCAPED.search(name))
        return names

    def find_present(self, values: pa.ChunkedArray, names: Sequence[str]) -> dict[str, Mask]:
        """For each name, the values that have that field, even as null."""
        decoder = _create_decoder(tuple(names), allows_others=True)
        objects = [parsed for text in _join_values(values) for parsed in decoder.decode_lines(text)]
        return {
            name: np.fromiter(map(len, map(attrgetter(f"f{index}"), objects)), np.int64, len(objects)) > 0
            for index, name in enumerate(names)
        }


def read_field_names(value: bytes) -> list[str]:
    return list(_ANY_FIELDS.decode(value))


def _join_values(values: pa.ChunkedArray) -> Iterator[pa.Buffer]:
    for start in range(0, len(values), _VALUES_PER_PARSE):
        yield text_of(values[start : start + _VALUES_PER_PARSE].combine_chunks(), b"\n")


@lru_cache(maxsize=8)
def _create_decoder(names: tuple[str, ...], allows_others: bool) -> msgspec.json.Decoder[Any]:
    attributes = {f"f{index}": name for index, name in enumerate(names)}
    members = [(attribute, msgspec.Raw, msgspec.Raw()) for attribute in attributes]
    struct = msgspec.defstruct("object", members, rename=attributes, forbid_unknown_fields=not allows_others, gc=False)
    return msgspec.json.Decoder(struct)
