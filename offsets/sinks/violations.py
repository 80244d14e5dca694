"""Finds the rows that violate CHECK and foreign key constraints with a query, rather than by failing on each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from offsets.arrays import Indices
from offsets.sifting import Reason
from offsets.sinks.columns import Column
from offsets.sinks.rules import CHECK_VIOLATION, FOREIGN_KEY_VIOLATION, Check, ForeignKey, describe_violation
from offsets.sinks.table import POSITION, Table, quoted

# Each round finds the children of the last round's orphans. A longer chain is left to the rows one by one.
_MAX_SELF_REFERENCE_ROUNDS = 20


def find_violations(
    table: Table, columns: Sequence[Column], rows: pa.Table, constraints: Sequence[Check | ForeignKey]
) -> Iterator[tuple[Check | ForeignKey, Indices, Reason]]:
    """For each constraint, the positions of the rows that violate it. A self-reference may point at any of `rows`."""
    needed = {name for constraint in constraints for name in constraint.columns}
    written = {column.name for column in columns}
    self_references = [key for key in constraints if isinstance(key, ForeignKey) and key.is_self_reference]
    needed.update(name for key in self_references for name in key.parent_columns)
    source = table.load_temporary([column for column in columns if column.name in needed], rows)
    for constraint in constraints:
        state = CHECK_VIOLATION if isinstance(constraint, Check) else FOREIGN_KEY_VIOLATION
        reason = describe_violation(state, constraint.name)
        condition = format_violation(constraint)
        if isinstance(constraint, Check) or constraint not in self_references or constraint.is_deferred:
            yield (
                constraint,
                _fetch_positions(table, f"SELECT {POSITION.name} FROM {source.name} AS new", condition),
                reason,
            )
        elif set(constraint.parent_columns) <= written:
            condition += f" AND {format_violation(constraint._replace(parent=source.name))}"
            for _ in range(_MAX_SELF_REFERENCE_ROUNDS):
                deleted = _fetch_positions(
                    table, f"DELETE FROM {source.name} AS new", f"{condition} RETURNING {POSITION.name}"
                )
                if not len(deleted):
                    break
                yield constraint, deleted, reason


def format_violation(constraint: Check | ForeignKey) -> str:
    """A condition on the row `new`."""
    if isinstance(constraint, Check):
        return f"NOT ({constraint.expression})"
    child = [f"new.{quoted(name)}" for name in constraint.columns]
    parent = [f"parent.{quoted(name)}" for name in constraint.parent_columns]
    return (
        f"{' AND '.join(f'{name} IS NOT NULL' for name in child)} AND NOT EXISTS "
        f"(SELECT 1 FROM {constraint.parent} AS parent WHERE ({', '.join(parent)}) = ({', '.join(child)}))"
    )


def _fetch_positions(table: Table, statement: str, condition: str) -> Indices:
    return np.array(table.execute(f"{statement} WHERE {condition}").scalars().all(), np.int64)
