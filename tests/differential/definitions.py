"""Plain descriptions of a table and of how it is written. The oracle and the handler each interpret them."""

import json
from dataclasses import dataclass, field

from tests.differential.column_types import ColumnType

KEY, VERSION, DELETED, PARENT = "k", "version", "is_deleted", "parent"


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType
    # JSON text.
    default: str | None = None
    is_required: bool = False


@dataclass(frozen=True)
class Constraint:
    # "unique", "differs", "at_least", "at_most", "foreign_key", "deferred_foreign_key", "self_reference",
    # "rejecting_trigger" or "counting_trigger".
    kind: str
    column: Column
    # JSON text: the operand of a CHECK or trigger, or the value that the referenced table lacks.
    operand: str


@dataclass(frozen=True)
class Write:
    # "append", "upsert", or "loader" for the handler of `offsets run`.
    method: str
    key: tuple[str, ...] = ()
    merge: dict[str, str] = field(default_factory=dict)
    latest_by: str | None = None
    delete_when: str | None = None
    on_match: str = "update"
    # Columns of the table that the handler drops from the frame.
    omitted_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    columns: tuple[Column, ...]
    # "primary", "plain" or "none".
    key_index: str
    constraints: tuple[Constraint, ...]
    write: Write

    @property
    def key(self):
        return self.write.key or (KEY,)

    def get_column(self, name):
        return next((column for column in self.columns if column.name == name), None)

    def has_constraint(self, *kinds):
        return any(constraint.kind in kinds for constraint in self.constraints)

    def has_deferred_updates(self):
        """A deferred constraint checks only the last state of a row in a batch, whereas the oracle checks each."""
        return bool(self.write.key) and self.has_constraint("deferred_foreign_key")


def encode_record(record):
    """A record is a dict from field names to JSON text, or a malformed value: bytes or None."""
    if not isinstance(record, dict):
        return record
    return ("{" + ",".join(f"{json.dumps(name)}:{value}" for name, value in record.items()) + "}").encode()
