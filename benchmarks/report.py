"""A table of figures, and how it is printed."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    digits: int = 0


@dataclass
class Report:
    """`settings` are what must be equal for rows of two runs to be comparable."""

    name: str
    settings: dict[str, Any]
    columns: Sequence[Column]
    rows: dict[str, Row] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def compare(self, column: Column, name: str, other: str) -> None:
        """Add the ratio of two rows, if both were measured."""
        ours, theirs = (self.rows.get(row, {}).get(column.key) for row in (name, other))
        if ours and theirs:
            self.ratios[f"{name} / {other}: {column.title}"] = ours / theirs

    def show(self) -> None:
        table = Table("", box=box.SIMPLE_HEAD)
        for column in self.columns:
            table.add_column(column.title, justify="right", max_width=15)
        for name, row in self.rows.items():
            table.add_row(name, *(_cell(row.get(column.key), column.digits) for column in self.columns))
        print(f"\n{self.name}: " + ", ".join(f"{key} {value:,}" for key, value in self.settings.items()))
        Console(width=140).print(table)
        for label, ratio in self.ratios.items():
            print(f"{ratio:8.2f}x  {label}")
        print(*self.notes, sep="\n", flush=True)


def medians(runs: Sequence[Row]) -> Row:
    """The median of each figure, with the runs that it came from."""
    figures = {key: [run[key] for run in runs if run[key] is not None] for key in runs[0]}
    middle = {key: statistics.median(values) if values else None for key, values in figures.items()}
    return {**middle, "repeats": len(runs), "runs": list(runs)}


def _cell(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"
