"""Draws throughput and memory: `chart.py RESULTS IMAGE`. Runs in an environment that has only matplotlib."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

OURS, PEER, MUTED = "#1f6feb", "#a8b1bb", "#57606a"
LABELS = {
    "offsets-arrow": "offsets, Arrow engine",
    "offsets-spark": "offsets, Spark engine",
    "offsets-spark-connector": "offsets, Spark with executors reading",
    "flink": "Flink, JDBC XA",
    "spark-jdbc": "Spark foreachBatch + JDBC",
    "pathway": "Pathway",
    "quix": "Quix Streams",
}
PANELS = (
    ("Thousand rows a second, launch to last row", "rows_per_second", 1000),
    ("Peak memory, MB", "peak_megabytes", 1),
)


def draw(report: dict[str, Any]) -> Figure:
    rows, hardware = report["rows"], report["hardware"]
    names = sorted(LABELS.keys() & rows.keys(), key=lambda name: rows[name]["rows_per_second"])
    colours = [OURS if name.startswith("offsets") else PEER for name in names]
    figure = Figure(figsize=(10, 1.1 + 0.38 * len(names)), dpi=160, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for axes, (title, key, unit) in zip(panels, PANELS, strict=True):
        values = [rows[name][key] / unit for name in names]
        bars = axes.barh([LABELS[name] for name in names], values, height=0.66, color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.16 * max(values)))
        axes.tick_params(length=0, pad=8)
        axes.spines[:].set_visible(False)
    figure.supxlabel(
        f"{report['settings']['records']:,} JSON records from Kafka to Postgres; "
        f"{hardware['cores']} cores, shared with both servers",
        fontsize=9,
        color=MUTED,
    )
    return figure


def main(results: Path, image: Path) -> None:
    report = json.loads(results.read_text()).get("throughput") if results.exists() else None
    if not report or not LABELS.keys() & report["rows"].keys():
        sys.exit(f"{results} has no throughput figures. Run that suite first.")
    image.parent.mkdir(parents=True, exist_ok=True)
    draw(report).savefig(image)
    print(f"Drew {image}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
