"""Draws each whole job's speed as a multiple of eager's."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from race import SPEED
from timing import Row


def draw(rows: dict[str, Row], path: Path) -> None:
    figure = Figure(figsize=(8, 0.8 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(rows), [row[SPEED] for row in rows.values()], 0.6, color="#1f6fb4")
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("speed in a fusion block on the CPU, as a multiple of eager PyTorch's")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "npufuse"}):
        figure.savefig(path, metadata={"Date": None})
