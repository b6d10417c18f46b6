"""Draws each block's speed as a multiple of eager's."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from timing import Row


def draw(rows: list[Row], path: Path) -> None:
    ours = {row.name: row.value for row in rows if row.unit == "x eager"}
    theirs = {row.name: ours[row.name] / row.value for row in rows if row.unit == "x torch.compile"}
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for shift, label, speeds, colour in ((-0.2, "npufuse", ours, "#1f6fb4"), (0.2, "torch.compile", theirs, "#b0b0b0")):
        bars = axes.barh([at + shift for at in range(len(ours))], list(speeds.values()), 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(ours)), [name.replace("_", " ") for name in ours])
    axes.invert_yaxis()
    axes.set_xlabel("speed on the CPU, as a multiple of eager PyTorch's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "npufuse"}):
        figure.savefig(path, metadata={"Date": None})
