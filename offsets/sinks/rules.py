"""What a table's definition says about the rows that it accepts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offsets.sifting import Reason

NOT_NULL_VIOLATION = "23502"
FOREIGN_KEY_VIOLATION = "23503"
UNIQUE_VIOLATION = "23505"
CHECK_VIOLATION = "23514"
_VIOLATIONS = {
    NOT_NULL_VIOLATION: "violates a not-null constraint",
    FOREIGN_KEY_VIOLATION: "violates the foreign key constraint",
    UNIQUE_VIOLATION: "violates the unique constraint",
    CHECK_VIOLATION: "violates the check constraint",
    "23P01": "violates the exclusion constraint",
}


def describe_violation(
    sqlstate: str, constraint: str | None, column: str | None = None, message: str | None = None
) -> Reason:
    """The database's `message` can quote the row, so it is only the detail."""
    summary = _VIOLATIONS.get(sqlstate) or _describe_other_fault(sqlstate)
    summary += f" {constraint}" if constraint else ""
    summary += f" in the column {column}" if column else ""
    return Reason(f"it {summary}", (message or "")[:400])


def _describe_other_fault(sqlstate: str) -> str:
    if sqlstate.startswith(("22", "54")):
        return f"has a value that is malformed, out of range or too large (SQLSTATE {sqlstate})"
    return f"is refused by a trigger, a policy or a constraint (SQLSTATE {sqlstate})"


class Check(NamedTuple):
    name: str
    columns: Sequence[str]
    # SQL over the unqualified column names.
    expression: str


class ForeignKey(NamedTuple):
    name: str
    columns: Sequence[str]
    # Quoted, ready for a statement.
    parent: str
    parent_columns: Sequence[str]
    is_deferred: bool
    is_self_reference: bool
    # Whether a query of ours sees the parent's rows as the constraint does.
    is_readable: bool


class UniqueIndex(NamedTuple):
    """An exclusion constraint is one too, with no columns."""

    name: str
    # Those that it compares with the column's own equality.
    columns: Sequence[str]
    # Whether it compares nothing else, covers every row, takes nulls for distinct and is checked at once.
    is_plain: bool


@dataclass(frozen=True)
class Rules:
    checks: Sequence[Check] = ()
    foreign_keys: Sequence[ForeignKey] = ()
    unique_indexes: Sequence[UniqueIndex] = ()
    # Triggers, rewrite rules, policies or a view: only applying a row shows what it does.
    is_opaque: bool = False
    # Whether something besides `checks`, `foreign_keys` and NOT NULL can refuse a row for its own values.
    has_unlisted_checks: bool = False
    # Whether a default numbers the rows in the order of their insertion.
    has_sequence: bool = False
    # Whether INSERT ... ON CONFLICT DO NOTHING skips exactly the rows that a unique index would refuse.
    can_skip_conflicts: bool = False

    @property
    def has_self_reference(self) -> bool:
        return any(key.is_self_reference and not key.is_deferred for key in self.foreign_keys)

    def is_unique(self, key: Collection[str]) -> bool:
        return any(index.is_plain and set(index.columns) <= set(key) for index in self.unique_indexes)

    def find_cross_key_indexes(self, key: Collection[str], written: Collection[str]) -> list[UniqueIndex]:
        """The unique indexes in which the rows that an upsert writes can conflict."""
        # If a key can have several rows, they can conflict with each other.
        has_one_row = self.is_unique(key)
        return [
            index
            for index in self.unique_indexes
            if not (has_one_row and set(key) <= set(index.columns))
            and not (index.is_plain and set(index.columns).isdisjoint(written))
        ]
