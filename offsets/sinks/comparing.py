"""Compares fitted values as the database does: in Arrow where that is known to agree, and otherwise by asking it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offsets.arrays import Indices, get_storage
from offsets.sinks.columns import Column
from offsets.sinks.reducing import group_numbers
from offsets.sinks.table import POSITION, Table, quoted


def find_key_numbers(table: Table, columns: Sequence[Column], rows: pa.Table) -> Indices:
    """For each row, a number from zero that it shares with exactly the rows that are equal in `columns`."""
    comparable = {
        column.name: rows[column.name] if column.equals_as_arrow else _rank_column(table, column, rows)
        for column in columns
    }
    return group_numbers(pa.table(comparable), list(comparable))


def find_ranks(table: Table, columns: Sequence[Column], rows: pa.Table) -> Indices:
    """For each row, a small number that sorts as its values in `columns` do."""
    ranks = _rank_column(table, columns[0], rows)
    for column in columns[1:]:
        ranks = np.unique(ranks * len(rows) + _rank_column(table, column, rows), return_inverse=True)[1]
    return ranks


def _rank_column(table: Table, column: Column, rows: pa.Table) -> Indices:
    values = get_storage(rows[column.name].combine_chunks())
    if not column.sorts_as_arrow:
        source = table.load_temporary([column], rows)
        rank = f"dense_rank() OVER (ORDER BY {quoted(column.name)}) - 1"
        return np.array(table.execute(f"SELECT {rank} FROM {source.name} ORDER BY {POSITION.name}").scalars().all())
    if pa.types.is_floating(values.type):
        # As in Postgres, NaN equals itself and is the largest, and the two zeros are equal.
        return np.asarray(np.unique(values.to_numpy(zero_copy_only=False), return_inverse=True)[1])
    return np.asarray(pc.rank(values, tiebreaker="dense"), np.int64) - 1
