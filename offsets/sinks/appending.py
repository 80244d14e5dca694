"""Appends a frame by way of the driver.

Collecting `_topic`, `_partition`, `_offset` and `_key` from Spark is a good part of the work for narrow rows. Most
tables lack them, and they are then needed only to name a record that is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import pyarrow as pa

from offsets.decoding import ADDED_COLUMNS
from offsets.sinks.frames import is_spark, to_arrow
from offsets.sinks.table import Table

# Dropping columns is one more call to Spark, which small batches are spared.
FEWEST_RECORDS_TO_TRIM = 20_000


class _NeedsCoordinatesError(Exception):
    """A row was refused, and only the added columns can name its record."""


def append_frame(
    frame: Any, open_target: Callable[[], Table], use_dead_letters: bool, records: int, spare: set[str]
) -> tuple[pa.Table, Table] | None:
    """None if the frame was appended without its `spare` columns; otherwise its rows and the table, still to write.

    `spare` holds the added columns that the table lacked last time, and is brought up to date.
    The table is opened after the frame is collected, so that only a second try runs Spark in an open transaction.
    """
    if spare and records >= FEWEST_RECORDS_TO_TRIM and is_spark(frame) and not use_dead_letters:
        rows, target = to_arrow(frame.drop(*spare)), open_target()
        if spare <= _lacking(target) and not target.has_deferred_constraints:
            with suppress(_NeedsCoordinatesError), target.connection.begin_nested():
                target.append(rows, _give_up)
                return None
    rows, target = to_arrow(frame), open_target()
    spare.clear()
    spare.update(_lacking(target))
    return rows, target


def _lacking(target: Table) -> set[str]:
    return set(ADDED_COLUMNS) - {column.name.lower() for column in target.columns}


def _give_up(*_: object) -> NoReturn:
    raise _NeedsCoordinatesError
